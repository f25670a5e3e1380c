package engine

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// attachment is a hook's attachment, with the engine's count of it.
type attachment struct {
	hook.Attachment
	traits hook.Traits
	// cpu is what attaching has taken from allocprof.
	cpu time.Duration
	usage
}

// attachmentOf returns nil unless the process has an attachment of that hook.
func (p *process) attachmentOf(h hook.Hook) hook.Attachment {
	if p.attachment == nil || p.attachment.traits.Name != h.Traits().Name {
		return nil
	}
	return p.attachment.Attachment
}

// send tells the tracker of an event, and does what it says.
func (e *Engine) send(p *process, event tracker.Event) {
	for _, action := range e.tracker.Handle(p.Process, event) {
		switch action := action.(type) {
		case tracker.Identify:
			if p.handle != nil {
				e.identify(p)
				e.send(p, tracker.Identified{Excluded: !e.config.Filter.Allows(p.names)})
			}
		case tracker.Choose:
			if !p.deferred {
				e.begin(p)
				e.send(p, e.choose(p, e.isRationed(p)))
			}
		case tracker.Attach:
			e.attach(p, action.Settings)
		case tracker.Limit:
			if p.attachment != nil { // else it is being replaced, and the new one's Settings have the allowance
				p.attachment.Limit(action.Allowance)
			}
		case tracker.Detach:
			e.detach(p, action)
		case tracker.ForgetBlocks:
			p.forgetBlocks()
		case tracker.CountGap:
			e.totals.gaps++
			e.totals.gapTime += action.Length
		case tracker.Release:
			p.release()
		}
	}
	if reason := p.SkipReason(); reason != nil {
		delete(e.shortlist, p)
		if reason == tracker.ErrExcluded || reason == errClass {
			e.stopPages(p)
		}
		if reason == tracker.ErrExcluded {
			p.space = nil
			e.endRuntimes(p)
		}
	}
	if p.Windowed() && !p.info.Partial {
		e.noteWindows(p)
	}
	p.describe(func(info *aggregate.ProcessInfo) { info.Partial = p.Windowed() })
	e.activate(p)
	e.plan(p)
}

func (e *Engine) attach(p *process, settings hook.Settings) {
	chosen, target := p.chosen, e.target(p)
	if p.attachment == nil {
		p.attachment = &attachment{Attachment: chosen.New(), traits: chosen.Traits()}
	}
	a := p.attachment
	var result tracker.Updated
	var cpu time.Duration
	target.Pin(1)
	e.queue.updates++
	e.startJob(func() {
		cpu = cputime.Of(func() {
			if result.Err = e.hooks.MakeWay(target, a.traits.Name); result.Err == nil {
				result.Outcome, result.Err = a.Update(target, settings)
			}
		})
		result.At, result.Err = time.Now(), target.Process.OrGone(result.Err)
	}, func() {
		target.Pin(-1)
		e.queue.updates--
		a.cpu += cpu
		if target.Execs == p.execs && p.State() != tracker.Gone && !e.closing {
			result.Err = e.noteUpdate(p, chosen, target, result.Err)
		}
		e.send(p, result)
		e.checkCutOff(p)
	})
}

// noteUpdate returns the error that the tracker is to hear of.
func (e *Engine) noteUpdate(p *process, chosen hook.Hook, target hook.Target, err error) error {
	declined, isDeclined := errors.AsType[hook.Declined](err)
	switch {
	case err == nil || errors.Is(err, hook.ErrNotReady):
		p.describe(func(info *aggregate.ProcessInfo) {
			info.Hook, info.Allocator = chosen.Traits().Name, target.Allocators()
		})
		p.watchGrowth()
	case errors.Is(err, proc.ErrCopiedUp) && !p.reopened && p.space != nil:
		p.reopened = true // which may find the original in a lower layer
		return cmp.Or(p.space.Reload(), hook.ErrRenew)
	case !isDeclined:
	case declined.Reason != nil && p.Role() != tracker.Other && p.info.Hook == "":
		return fmt.Errorf("%w: -hook uprobe may work", declined.Reason) // the user asked for this hook on this process
	default:
		p.declined = append(p.declined[:len(p.declined):len(p.declined)], chosen) // children share the list
		if declined.Reason != nil {
			e.report.Warn("declined "+p.info.Comm, "cannot inject the "+chosen.Traits().Name+" hook", "process", p, "reason", declined.Reason)
		}
	}
	return err
}

func (e *Engine) checkCutOff(p *process) {
	if a := p.attachment; a != nil && a.traits.Traps && a.Usage().CutOff {
		e.account(p)
		e.send(p, tracker.CutOff{})
	}
}

func (e *Engine) detach(p *process, action tracker.Detach) {
	a := p.attachment
	if p.attachment = nil; a != nil {
		a.Stop()
		e.account(p)
		e.countUsage(p, a)
	}
	var target hook.Target
	removes := action.Remove != "" && p.handle != nil && e.readSpace(p) == nil
	if removes {
		target = e.target(p)
	}
	target.Pin(1)
	var cpu time.Duration
	e.queue.detaches++
	e.startJob(func() {
		if removes {
			if err := target.Process.OrGone(e.hooks.Named(action.Remove).Remove(target)); err != nil && !errors.Is(err, proc.ErrGone) {
				e.report.Warn("left "+target.Name, "the "+action.Remove+" hook stays in place, idle", "process", target.Name, "reason", err)
			}
		}
		if a != nil {
			cpu = a.Detach()
		}
	}, func() {
		target.Pin(-1)
		e.queue.detaches--
		if a != nil {
			e.closeAccount(p, a, cpu)
			cpu += a.cpu
		}
		e.send(p, tracker.Detached{Detach: action, CPU: cpu})
	})
}
