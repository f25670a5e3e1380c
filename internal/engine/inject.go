package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/allocprof/allocprof/internal/engine/tracker"
)

// Inject replaces the uprobes of a profiled process with a hook that patches its code, and waits until that is live.
func (e *Engine) Inject(ctx context.Context, pid int) error {
	var p *process
	err := e.do(func() error {
		p = e.processes[pid]
		if p == nil || p.space == nil {
			return fmt.Errorf("inject into %d: the process is not being profiled", pid)
		}
		p.injectionRequested = true
		if !e.hasTraplessHook(p) {
			return fmt.Errorf("inject into %s: this run does not allow the inline hook for it: restart with -hook inline", p)
		}
		e.send(p, tracker.InjectionRequested{})
		return nil
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, attachLimit)
	defer cancel()
	err = errClosed
	e.await(ctx, func() (done bool) {
		switch {
		case p.State() == tracker.Gone:
			err = errors.New("it has exited")
		case p.SkipReason() != nil:
			err = p.SkipReason()
		case !e.hasTraplessHook(p):
			err = errors.New("the injection was refused: the log has the reason")
		case p.State() == tracker.Attached && !p.attachment.traits.Traps:
			err = nil
		default:
			err = fmt.Errorf("the hook did not start within %v", attachLimit)
			return false
		}
		if err != nil {
			err = fmt.Errorf("inject into %s: %w", p, err)
		}
		return true
	})
	return err
}

func (e *Engine) hasTraplessHook(p *process) bool {
	chosen := e.hooks.Choose(e.target(p), p.declined)
	return chosen != nil && !chosen.Traits().Traps
}
