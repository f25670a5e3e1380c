package engine

import (
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/internal/stack/mmapwatch"
	"github.com/allocprof/allocprof/loader"
)

// Without BPF, the kernel tells of no fork, exec, exit or mapping. A program that has the inline hook
// tells of itself by its stream, a pidfd of its exit, and the rest is found in /proc each second.

// polling is what such a run knows of one program.
type polling struct {
	// codeAt is when its mappings were last listed.
	codeAt uint64
	// unloads is set once it has unloaded code. From then on, only its stream knows the code of a sample.
	unloads bool
	// opened is set once it has a stream, and lost once that was found gone while the process ran.
	opened, lost bool
}

// emptySpace lets a process that has gone find its files where we would.
func emptySpace(files *codemap.Files) (*codemap.Space, error) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return nil, err
	}
	defer self.Close()
	return files.EmptySpace(self)
}

func (e *Engine) discover(opened hook.Opened) {
	at := e.wallTime(opened.Time)
	p := e.processes[opened.PID]
	if p == nil {
		if p = e.adopt(opened.PID, opened.Parent, opened.Time); p == nil {
			return
		}
	}
	if opened.Execed {
		e.startProgram(p, at)
	}
	if p.handle == nil {
		e.poller.postExit(opened.PID, 0)
	}
	p.opened = true
	e.onCode(hook.Code{PID: opened.PID, Time: opened.Time, Mappings: opened.Mappings})
}

// adopt returns nil if the table of processes is full.
func (e *Engine) adopt(pid, parent int, at uint64) *process {
	e.onFork(&loader.ProcessEvent{PID: pid, Parent: parent, Time: at}, e.wallTime(at))
	p := e.processes[pid]
	if p != nil && p.space == nil {
		p.space = e.emptySpace.Fork(p.handle)
	}
	if p != nil && p.handle != nil && p.pidfd == nil {
		e.watchExit(p)
	}
	return p
}

func (e *Engine) startProgram(p *process, at time.Time) {
	e.onMapping(mmapwatch.Event{Kind: mmapwatch.Cleared, PID: p.info.PID})
	p.polling = polling{}
	e.onExec(p, at)
}

// findProgram is for an exec that no stream has told of.
func (e *Engine) findProgram(p *process) {
	e.startProgram(p, time.Now())
	if p.space != nil {
		p.space.Reload() // if it fails, so does the choice of a hook, which says why
	}
}

func (e *Engine) onCode(code hook.Code) {
	p := e.processes[code.PID]
	if p == nil || p.space == nil || e.poller == nil {
		return
	}
	if code.Replaces {
		p.unloads = true
		p.space.RemoveUnmapped(code.Mappings)
		return
	}
	if len(code.Mappings) > 0 {
		p.codeAt = code.Time
	}
	for _, m := range code.Mappings {
		known := slices.ContainsFunc(p.space.Regions(), func(r codemap.Region) bool {
			return r.Start == m.Start && r.End == m.End && r.Inode == m.Inode && r.Offset == m.Offset
		})
		if !known {
			e.onMapping(mmapwatch.Event{Kind: mmapwatch.Mapped, PID: code.PID, Time: code.Time, Mapping: m})
		}
	}
}

// rereadCode lists the mappings unless that has been done since a sample. It reports whether it did.
func (e *Engine) rereadCode(p *process, sampled uint64) bool {
	if e.poller == nil || p.unloads || sampled <= p.codeAt {
		return false
	}
	p.codeAt = cputime.Monotonic()
	mappings, err := e.hooks.Stream.Mappings(p.info.PID)
	if err == nil { // else its stream has brought them, if it could
		e.onCode(hook.Code{PID: p.info.PID, Time: p.codeAt, Mappings: mappings})
	}
	return err == nil
}

func (e *Engine) pollProcesses() {
	if e.poller == nil {
		return
	}
	for _, p := range e.allProcesses() {
		if !e.pollExit(p) {
			e.pollProcess(p)
		}
	}
}

func (e *Engine) pollProcess(p *process) {
	// A program that has the hook sends its stream well before the next tick.
	lost := p.opened && p.Streams() && !e.hooks.Stream.Running(p.info.PID)
	if !p.opened && !p.isLauncher() && p.names.Executable != "" {
		lost = p.handle.Executable() != p.names.Executable
	}
	if lost && p.lost {
		e.findProgram(p)
	} else {
		p.lost = lost
	}
	for _, pid := range p.handle.Children() {
		if e.follows(pid) || slices.Contains(p.earlierChildren, pid) {
			continue
		}
		if child := e.adopt(pid, p.info.PID, cputime.Monotonic()); child != nil && child.handle != nil && child.handle.Executable() != p.names.Executable {
			e.findProgram(child)
		}
	}
}

// NoteExit gives the status of a command that has been waited for.
func (e *Engine) NoteExit(pid int, status syscall.WaitStatus) {
	if e.poller != nil {
		e.poller.postExit(pid, status)
	}
}

// Unprivileged returns why BPF is not in use, or nil if it is.
func (e *Engine) Unprivileged() error { return e.noBPF }

// noteLoaded is for a command that stands at its start, of whose exec nothing has told.
func (e *Engine) noteLoaded(p *process) {
	if e.poller != nil && p.isLauncher() && p.State() != tracker.Gone {
		e.findProgram(p)
	}
}
