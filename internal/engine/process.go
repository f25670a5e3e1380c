package engine

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/process/labels"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/callstack"
	"github.com/allocprof/allocprof/internal/stack/codemap"
)

// maxProcesses limits the processes that are known at once, profiled or not.
const maxProcesses = 16384

// process is the engine's side of a process that the tracker has a record of.
type process struct {
	*tracker.Process
	identity
	choice
	attachment *attachment
	accounts
	paging
	residency
	polling
	cpu      cpuMeter
	jobShare jobShare
	// parentPID is 0 unless the fork was observed.
	parentPID int
	// injectionRequested is the user's consent to an injection into this process and its later children.
	injectionRequested bool
	// isCommand is set if we started it. earlierChildren are those that it had before it was named.
	isCommand       bool
	earlierChildren []int
	// pidfd is nil unless watchExit waits on it.
	pidfd *os.File
	// pins counts the looks that still need the handle, which is closed after them if released is set.
	pins     int
	released bool
	// queued is set while it is in the lookQueue.
	queued bool
}

// identity is who a process is, and what code it has.
type identity struct {
	handle             *proc.Process // nil if it was gone before we heard of it
	info               aggregate.ProcessInfo
	names              labels.Identity
	execs, anchorExits int
	reviewed           time.Time
	// space is nil on a whole host until the process has lived long enough to be worth a look.
	space    *codemap.Space
	runtimes callstack.Runtimes
}

func (p *process) String() string { return fmt.Sprintf("%d (%s)", p.info.PID, human.Text(p.info.Comm)) }

// LogValue is for JSON logs, which take no notice of String.
func (p *process) LogValue() slog.Value { return slog.StringValue(p.String()) }

func (p *process) isDue() bool { return !p.Due().IsZero() && !p.Due().After(time.Now()) }

func (p *process) isExiting() bool { return p.handle == nil || p.handle.IsExiting() }

func (p *process) release() {
	if p.pidfd != nil {
		p.pidfd.Close()
	}
	if p.released = true; p.handle != nil && p.pins == 0 {
		p.handle.Close()
	}
}

func (p *process) unpin() {
	if p.pins--; p.released {
		p.release()
	}
}

// described is the process as users see it.
func (p *process) described() aggregate.ProcessInfo {
	info := p.info
	if p.paged && (info.Hook == "" || p.SkipReason() != nil) {
		info.Hook = aggregate.NoHook
	}
	return info
}

// describe changes what the model says of the process.
func (p *process) describe(change func(*aggregate.ProcessInfo)) {
	change(&p.info)
	now, before := p.described(), p.published
	same := now.Comm == before.Comm && now.Hook == before.Hook && now.Allocator == before.Allocator &&
		now.Partial == before.Partial && maps.Equal(now.Labels, before.Labels)
	if !same && p.model != nil {
		p.published = now
		p.model.Update(now)
	}
}

// target is what a hook may know of the process.
func (e *Engine) target(p *process) hook.Target {
	t := hook.Target{
		Process: p.handle, Name: p.String(), Comm: p.info.Comm, Executable: p.names.Executable,
		Execs: p.execs, AnchorExits: p.anchorExits, Recipe: p.runtimes.Program(),
		Busy: p.Busy() && e.mayInject(p), Held: p.Role() == tracker.Starting, InjectionRequested: p.injectionRequested,
	}
	t.Carries, t.Inherited = p.Carries()
	if p.space != nil {
		t.Files = e.catalog.Hookable(p.space.Regions())
	}
	return t
}

func (e *Engine) follows(pid int) bool { return e.processes[pid] != nil }

func (e *Engine) allProcesses() []*process { return slices.Collect(maps.Values(e.processes)) }

// add records a process that the kernel follows already.
func (e *Engine) add(pid int, handle *proc.Process, life *tracker.Process) (*process, error) {
	if stale := e.processes[pid]; stale != nil {
		e.remove(stale, life.Found()) // its exit was lost, and its PID reused
	}
	p := &process{Process: life, identity: identity{handle: handle, info: aggregate.ProcessInfo{PID: pid}}}
	if len(e.processes) == maxProcesses {
		e.report.Drop(dropProcessTableFull, 1)
		p.release()
		return nil, fmt.Errorf("the table of %d processes is full", maxProcesses)
	}
	e.processes[pid] = p
	return p, nil
}

// follow starts to follow a running process. Nothing is planned for it yet.
func (e *Engine) follow(pid int) (*process, error) {
	if pid == os.Getpid() {
		return nil, errors.New("that is allocprof itself")
	}
	handle, err := proc.Open(pid)
	if err != nil {
		return nil, err
	}
	if err = e.kernel.Follow(pid); err == nil {
		// From here on its exit is reported; it may have come before.
		_, err = handle.LiveThread()
	}
	if err != nil {
		e.kernel.Unfollow(pid)
		return nil, errors.Join(err, handle.Close())
	}
	p, err := e.add(pid, handle, e.tracker.Add())
	if err == nil && !e.host() {
		e.meterCPU(p)
	}
	if err == nil && e.poller != nil {
		p.earlierChildren = handle.Children()
	}
	return p, err
}

// unfollow drops a process that has never been attached.
func (e *Engine) unfollow(p *process) {
	e.kernel.Unfollow(p.info.PID)
	delete(e.processes, p.info.PID)
	e.send(p, tracker.Exited{At: time.Now()})
}

// remove is for a process that has exited.
func (e *Engine) remove(p *process, at time.Time) {
	e.dropMissedFrees(p)
	if p.Role() != tracker.Other && p.described().Hook != "" && e.totals.samples == 0 {
		e.modelOf(p) // so that an empty profile still says whose it is
	}
	e.endProgram(p, (*aggregate.Process).Exit, at)
	e.totals.job.AddExit(p.jobShare.peak, len(e.processes))
	e.chargeParent(p, at)
	p.space.End()
	e.endRuntimes(p)
	delete(e.processes, p.info.PID)
	delete(e.shortlist, p)
	e.send(p, tracker.Exited{At: at})
	if p.Role() != tracker.Other {
		e.countNamed(-1)
	}
}

func (e *Engine) countNamed(change int) {
	e.named += change
	select {
	case <-e.ended:
	default:
		if e.named == 0 {
			close(e.ended)
		}
	}
}

// identify reads the process's names, which exec, prctl and a move to another cgroup all change.
func (e *Engine) identify(p *process) {
	names := e.labels.Read(p.handle)
	if names.Executable == "" && p.info.Comm != "" {
		return // it is exiting
	}
	names.Labels = e.shareLabels(names.Labels)
	p.names = names
	p.describe(func(info *aggregate.ProcessInfo) { info.Comm, info.Labels = names.Comm, names.Labels })
}

// shareLabels saves memory, and lets a scrape work each set out once.
func (e *Engine) shareLabels(labels map[string]string) map[string]string {
	const maxSets = 4096
	key := labelset.Set(labels).Key()
	if e.labelSets[key] == nil {
		if len(e.labelSets) == maxSets {
			clear(e.labelSets)
		}
		e.labelSets[key] = labels
	}
	return e.labelSets[key]
}

// readSpace reads the process's mappings unless they are known.
func (e *Engine) readSpace(p *process) (err error) {
	if p.space == nil {
		p.space, err = e.files.NewSpace(p.handle)
	}
	e.findRuntimes(p)
	if errors.Is(err, os.ErrPermission) {
		return errors.New("permission denied: " + proc.Grant("CAP_SYS_PTRACE and CAP_DAC_OVERRIDE"))
	}
	return err
}
