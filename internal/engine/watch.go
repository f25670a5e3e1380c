package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// attachLimit is how long Watch waits for a hook.
const attachLimit = 30 * time.Second

var errClosed = errors.New("the profiler is closed")

// do runs work on the loop, unless the run has ended.
func (e *Engine) do(work func() error) error {
	err := errClosed
	e.loop.do(func() {
		if !e.closing {
			err = work()
		}
	})
	return err
}

// Watch profiles running processes, and the children that they start from now on. It attaches to
// none unless all can be profiled, and returns once their hooks are live.
func (e *Engine) Watch(ctx context.Context, pids []int) (infos []aggregate.ProcessInfo, err error) {
	var named []*process
	err = e.do(func() error {
		var fresh []*process
		for _, pid := range pids {
			p, isNew, err := e.admit(pid)
			if isNew {
				fresh = append(fresh, p)
			}
			if err != nil {
				for _, p := range fresh {
					e.unfollow(p)
				}
				return err
			}
			named = append(named, p)
		}
		for _, p := range named {
			e.name(p, tracker.Requested{})
			if e.poller != nil && p.pidfd == nil {
				e.watchExit(p)
			}
		}
		return nil
	})
	for _, p := range named {
		if err != nil {
			return nil, err
		}
		var info aggregate.ProcessInfo
		info, err = e.awaitAttach(ctx, p)
		infos = append(infos, info)
	}
	if err != nil {
		return nil, err
	}
	e.loop.do(e.warnOfMissingFunctions)
	return infos, nil
}

func (e *Engine) name(p *process, event tracker.Event) {
	if p.Role() == tracker.Other {
		e.countNamed(1)
	}
	e.send(p, event)
	e.unbudgeted = e.unbudgeted || p.Budget() == 0
}

// Examine says how Watch would profile a process, or why it would not. It changes nothing in it.
func (e *Engine) Examine(pid int) (info aggregate.ProcessInfo, notes []string, err error) {
	err = e.do(func() error {
		p, isNew, err := e.admit(pid)
		if isNew {
			defer e.unfollow(p)
		}
		if err != nil {
			return err
		}
		target := e.target(p)
		info = p.info
		if p.chosen == nil {
			info.Hook, notes = aggregate.NoHook, []string{e.whyNoHook(p).Error()}
			return nil
		}
		info.Hook, info.Allocator = p.chosen.Traits().Name, target.Allocators()
		notes, err = p.chosen.Examine(target)
		if note := e.missingFunctionsNote(); note != "" {
			notes = append(notes, note)
		}
		return err
	})
	return info, notes, err
}

// admit follows a process, and chooses its hook. isNew says that it was not followed before.
func (e *Engine) admit(pid int) (p *process, isNew bool, err error) {
	if p = e.processes[pid]; p == nil { // else the child of another that was named
		p, err = e.follow(pid)
		isNew = err == nil
	}
	if errors.Is(err, proc.ErrGone) || err == nil && p.handle == nil {
		return p, isNew, fmt.Errorf("attach to %d: no such process: check the PID with ps, in allocprof's own PID namespace", pid)
	}
	if err != nil {
		return p, isNew, fmt.Errorf("attach to %d: %w", pid, err)
	}
	if status, err := p.handle.Status(); err == nil && status["Tgid"] != strconv.Itoa(pid) {
		return p, isNew, fmt.Errorf("attach to %d: that is a thread: give its process, %s", pid, status["Tgid"])
	}
	e.identify(p)
	if err := e.refusal(e.choose(p, false).Err); err != nil {
		return p, isNew, fmt.Errorf("attach to %s: %w", p, err)
	}
	return p, isNew, nil
}

func (e *Engine) awaitAttach(ctx context.Context, p *process) (info aggregate.ProcessInfo, err error) {
	ctx, cancel := context.WithTimeout(ctx, attachLimit)
	defer cancel()
	err = errClosed
	e.await(ctx, func() bool {
		info, err = p.described(), e.refusal(p.SkipReason())
		if err == nil {
			e.tellOfSkip(p)
		}
		over := p.SkipReason() != nil || p.State() == tracker.Gone || p.State() == tracker.Attached || p.FollowsBlocks() || p.Busy()
		if !over {
			err = fmt.Errorf("its hook did not come up in %v: if the process is stopped, let it continue", attachLimit)
		} else if p.State() == tracker.Gone && info.Hook == "" {
			err = cmp.Or(err, errors.New("it has exited"))
		}
		if err != nil {
			err = fmt.Errorf("attach to %s: %w", p, err)
		}
		return over
	})
	return info, err
}

// WatchAll profiles every process that runs now; later ones are found as they start. It returns
// the numbers of those that are profiled and of those that are not.
func (e *Engine) WatchAll(ctx context.Context) (profiled, skipped int, err error) {
	var first, busy []*process
	err = e.do(func() error {
		if !e.host() {
			return errors.New("watch all processes: the profiler was not started for that")
		}
		err := e.rescan()
		first = e.allProcesses()
		busy = slices.Clone(first)
		return err
	})
	if err != nil {
		return 0, 0, err
	}
	e.await(ctx, func() bool {
		// From the end only, so that each turn costs the same however many there are.
		for len(busy) > 0 && !busy[len(busy)-1].awaitsFirstAttach() {
			busy = busy[:len(busy)-1]
		}
		return len(busy) == 0
	})
	err = e.do(func() error {
		for _, p := range first {
			if p.SkipReason() != nil && !p.paged {
				skipped++
			} else if p.described().Hook != "" {
				profiled++
			}
		}
		e.publishHealth()
		return ctx.Err()
	})
	return profiled, skipped, err
}

func (p *process) awaitsFirstAttach() bool {
	return p.SkipReason() == nil && p.info.Hook == "" && (p.State() == tracker.Attaching || !p.Due().IsZero())
}

// Hold follows a process that is about to exec a command, and that the caller stops whenever it has
// mapped code, to call Sync. With deferred, it gets no hook before Release: one is on its way into it.
func (e *Engine) Hold(pid int, deferred bool) error {
	return e.do(func() error {
		p, err := e.follow(pid)
		if err != nil {
			return err
		}
		p.deferred, p.isCommand = deferred, true
		e.name(p, tracker.Holding{})
		e.startPages(p)
		return e.readSpace(p)
	})
}

// Release ends a Hold once the command's libraries are loaded, and says how it is profiled. If the
// caller could not stop the command, it first waits a while for the command's stream.
func (e *Engine) Release(pid int, stopped bool) (info aggregate.ProcessInfo, err error) {
	var p *process
	e.loop.do(func() { p = e.processes[pid] })
	if p == nil {
		return info, errors.New("profile the command: it has exited")
	}
	if !stopped {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		e.await(ctx, func() bool { return p.opened })
	}
	e.loop.do(func() {
		e.noteLoaded(p)
		p.deferred = false
		e.send(p, tracker.Changed{By: time.Now()})
	})
	// A hook that is still loading cannot get further while the command stands still.
	e.await(context.Background(), func() bool { return p.State() != tracker.Attaching && (p.info.Hook != "" || !p.isDue()) })
	err = e.do(func() error {
		e.send(p, tracker.Released{})
		info = p.described()
		if err := e.refusal(p.SkipReason()); err != nil {
			return fmt.Errorf("profile %s: %w", p, err)
		}
		e.tellOfSkip(p)
		e.warnOfMissingFunctions()
		return nil
	})
	return info, err
}
