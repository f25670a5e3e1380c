package engine

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/mmapwatch"
	"github.com/allocprof/allocprof/loader"
)

// maxRestoreTime ends the chase after children that are forked, with a hook in them, during Close.
const maxRestoreTime = 5 * time.Second

func (e *Engine) onProcessEvent(event *loader.ProcessEvent) {
	p, at := e.processes[event.PID], e.wallTime(event.Time)
	e.expectMappings(p)
	switch {
	case event.Change == loader.Forked:
		e.onFork(event, at)
	case p == nil || e.closing:
	case event.Change == loader.Execed:
		e.onExec(p, at)
	case event.Change == loader.Exited:
		if !tracker.Retryable(p.SkipReason()) { // any other may have come of the exit itself
			e.warnOfSkip(p)
		}
		e.exitPages(p, event)
		e.recordExit(p, event)
		paged := p.paged
		e.remove(p, at)
		e.postmortems.offer(p.model, paged, event)
	case event.Change == loader.AnchorExit && p.attachment != nil:
		p.anchorExits++
		e.send(p, tracker.Changed{By: at})
	}
}

// expectMappings does not apply to a whole host, where new programs are left to settle anyway.
func (e *Engine) expectMappings(p *process) {
	if p != nil && !e.host() && e.poller == nil {
		e.loop.watcher.Hurry()
	}
}

func (e *Engine) onFork(event *loader.ProcessEvent, at time.Time) {
	if known := e.processes[event.PID]; known != nil && (known.Found().After(at) || e.closing) {
		return // a scan of /proc was quicker
	}
	if e.closing && at.Sub(e.upkeep.closedAt) > maxRestoreTime {
		return
	}
	handle, err := proc.Open(event.PID) // if it is gone, it may still have left children
	if err != nil && !errors.Is(err, proc.ErrGone) {
		e.report.Drop(dropProcessTableFull, 1) // no descriptor is left for it
	}
	parent, birth := e.processes[event.Parent], tracker.Birth{At: at, SharesMemory: event.SharesMemory}
	if parent == nil {
		parent = &process{}
	}
	child, err := e.add(event.PID, handle, e.tracker.Fork(parent.Process, birth))
	if err != nil {
		return // counted
	}
	child.info.Comm, child.info.Labels, child.names = parent.info.Comm, parent.info.Labels, parent.names
	child.declined, child.injectionRequested = parent.declined, parent.injectionRequested
	child.parentPID, child.cpu.started = event.Parent, true // a child's CPU clock starts at 0
	if child.Streams() {
		child.info.Hook, child.info.Allocator = parent.info.Hook, parent.info.Allocator
	}
	child.jobShare = newJobShare(parent, event)
	e.inheritPages(child, parent, event)
	if _, inherited := child.Carries(); parent.space != nil && (inherited || !e.host()) {
		child.space = parent.space.Fork(handle)
		e.findRuntimes(child)
	}
	if e.closing {
		e.send(child, tracker.Stopped{})
	}
	e.plan(child)
}

func (e *Engine) onExec(p *process, at time.Time) {
	e.endProgram(p, (*aggregate.Process).Exec, at)
	p.accounts, p.choice = accounts{}, choice{deferred: p.deferred}
	p.execs++
	p.jobShare.noteExec()
	e.endRuntimes(p)
	delete(e.shortlist, p)
	if p.paged {
		p.start = &aggregate.Usage{Threads: 1}
	}
	if e.host() {
		p.space, p.info.Hook = nil, ""
	} else if p.handle != nil {
		e.identify(p)
		e.findRuntimes(p) // the new program was mapped before this event
	}
	e.send(p, tracker.Execed{At: at})
}

func (e *Engine) onMapping(event mmapwatch.Event) {
	p, at := e.processes[event.PID], e.wallTime(event.Time)
	e.expectMappings(p)
	switch {
	case p == nil:
	case event.Kind == mmapwatch.Renamed:
		p.describe(func(info *aggregate.ProcessInfo) { info.Comm = event.Comm })
		if e.host() && (p.space != nil || p.SkipReason() == tracker.ErrExcluded) {
			e.send(p, tracker.Changed{By: at.Add(tracker.SettleTime)}) // a filter may now judge it otherwise
		}
	case p.space == nil:
	case event.Kind == mmapwatch.Cleared:
		p.space.Clear()
		e.endRuntimes(p)
	case p.space.Map(event.Mapping) != nil && p.handle != nil:
		e.findRuntimes(p)
		e.onFile(p, event.Mapping, at)
	}
}

func (e *Engine) onFile(p *process, m proc.Mapping, at time.Time) {
	target := e.target(p)
	for _, file := range target.Files {
		if file.Region.Start < m.End && m.Start < file.Region.End {
			chosen := e.hooks.Choose(target, p.declined)
			e.send(p, tracker.Mapped{At: at, Unseen: chosen != nil && !chosen.Sees(target, file, p.attachmentOf(chosen))})
		}
	}
}

// rescan finds the processes that started, and drops those that ended, without our hearing of it.
func (e *Engine) rescan() error {
	for _, p := range e.processes {
		if p.handle == nil {
			e.remove(p, time.Now())
		} else if _, err := p.handle.LiveThread(); errors.Is(err, proc.ErrGone) {
			e.remove(p, time.Now())
		}
	}
	if !e.host() {
		return nil
	}
	pids, err := proc.PIDs()
	for _, pid := range pids {
		if e.follows(pid) || pid == os.Getpid() {
			continue
		}
		switch p, err := e.follow(pid); {
		case errors.Is(err, proc.ErrGone):
		case err != nil:
			e.report.Fail(fmt.Sprintf("process %d is not profiled", pid), err)
		case p.handle.IsKernelThread():
			e.unfollow(p)
		default:
			e.plan(p)
		}
	}
	return err
}

func (e *Engine) recoverLostEvents() {
	if lost := e.kernel.Drops()[loader.DropProcessEvent]; lost != e.upkeep.lostProcesses {
		if err := e.rescan(); err != nil { // the next tick tries again
			e.report.Fail("processes that started while events were lost are not profiled yet", err)
		} else {
			e.upkeep.lostProcesses = lost
		}
		// After an exec that we did not hear of, the kernel has forgotten the old program's blocks.
		e.sweepSoon(e.allProcesses())
	}
	if lost := e.loop.lostMappings.Load(); lost != e.upkeep.lostMappings {
		e.upkeep.lostMappings = lost
		for _, p := range e.processes {
			p.names.Labels = nil // it may have been renamed, so the next check reads it all
			if p.space == nil {
				continue
			}
			if err := p.space.Reload(); err != nil && !p.isExiting() {
				e.report.Fail("the stacks of "+p.String()+" may be truncated, as its mappings cannot be read", err)
			}
			e.findRuntimes(p)
			e.send(p, tracker.Changed{By: time.Now()})
		}
	}
}
