package tracker

import (
	"cmp"
	"errors"
	"time"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// The events that lead to an attach and a detach.
type (
	// Due says that the time from Process.Due has come.
	Due struct{}
	// Identified has Excluded set if a filter leaves the process out, unless it was named.
	Identified struct{ Excluded bool }
	// Chosen has a hook, or the reason that there is none.
	Chosen struct {
		Hook hook.Traits
		// Upgradable says that a cheaper hook would be chosen if the process were busy.
		Upgradable bool
		Err        error
	}
	// Updated is the result of hook.Attachment.Update. At is when that returned.
	Updated struct {
		At      time.Time
		Outcome hook.Outcome
		Err     error
	}
	// Detached has the CPU time that the attachment took from allocprof in its whole life.
	Detached struct {
		Detach
		CPU time.Duration
	}
)

func (Due) apply(s *step) {
	if s.Due().IsZero() {
		return
	}
	s.due, s.dueIfStreaming = time.Time{}, time.Time{}
	if s.windowIsOver() {
		s.endWindow()
	} else {
		s.do(Identify{})
	}
}

func (e Identified) apply(s *step) {
	if e.Excluded && s.role == Other {
		s.leaveOut(ErrExcluded)
	} else {
		s.do(Choose{})
	}
}

// leaveOut also takes out a hook that the process has inherited, or it would pay for nothing.
func (s *step) leaveOut(reason error) {
	if s.attachment != nil || s.streams {
		s.do(ForgetBlocks{})
	}
	s.restore()
	s.load = calm
	s.skip(reason)
}

func (e Chosen) apply(s *step) {
	if e.Err == ErrNotShortlisted {
		s.leaveOut(e.Err)
		return
	}
	if e.Err != nil {
		s.fail(e.Err)
		return
	}
	s.skipReason = nil
	if s.load == windowed && !e.Hook.Traps {
		s.load = busy // it has come to earn a cheaper hook
	}
	if s.attachment != nil && s.attachment.hook.Name != e.Hook.Name {
		s.replace()
	}
	switch {
	case e.Hook.Patches && !s.isLive() && (s.detaches > 0 || s.role != Starting && s.now.Before(s.loaded)):
		s.due = s.now.Add(loadTime / 5)
	case s.load == windowed && s.attachment == nil && !s.windowMayStart():
	default:
		s.attach(e)
	}
}

func (s *step) attach(chosen Chosen) {
	if s.attachment == nil {
		s.attachment = &attachment{}
		if s.load == windowed {
			s.attachment.window = &window{allowance: s.budget.WindowAllowance(&s.meter, s.now)}
		}
	}
	a := s.attachment
	a.hook, a.upgradable, a.asked, a.outdated = chosen.Hook, chosen.Upgradable, s.now, false
	if s.inherited && s.carries.Traps && s.budget > 0 {
		s.meter.Charge(s.now, s.now.Sub(s.began)) // it may have done nothing but trap since its fork
	}
	allowance, limited := s.allowance()
	s.state = Attaching
	s.do(Attach{hook.Settings{Window: a.window != nil, Allowance: allowance, Limited: limited}})
}

func (e Updated) apply(s *step) {
	if s.state == Gone {
		s.hasReported = s.hasReported || e.Err == nil && !e.Outcome.MissedSinceStart && !s.attachment.stale
		s.windUp()
		return
	}
	s.state = Found
	declined, isDeclined := errors.AsType[hook.Declined](e.Err)
	switch a := s.attachment; {
	case s.stopping:
		s.restore()
	case a.stale:
		s.keepAcrossExec()
	case e.Err == nil:
		s.goLive(e)
	case errors.Is(e.Err, hook.ErrNotReady):
		// Look soon, then ever less often.
		s.dueBy(s.now.Add(min(max(s.now.Sub(s.began)/8, 200*time.Microsecond), time.Second)))
	case errors.Is(e.Err, hook.ErrRenew):
		s.gapStart = cmp.Or(s.gapStart, a.asked)
		s.replace()
		s.dueBy(s.now)
	case isDeclined && !errors.Is(e.Err, proc.ErrGone):
		s.replace()
		if s.load == busy && declined.Reason != nil {
			s.load = windowed
		}
		s.dueBy(s.now)
	default:
		s.fail(e.Err)
	}
}

func (s *step) goLive(e Updated) {
	a := s.attachment
	s.hasReported = true
	if e.Outcome.MissedSinceStart {
		s.gapStart = s.began
	}
	// A program that was left to settle has no gap, but was not sampled from its start either.
	if s.sampled == 0 && s.gapStart.IsZero() && !s.config.Host {
		s.liveSince = s.began
	}
	s.liveSince = cmp.Or(s.liveSince, e.At)
	a.live, s.carries, s.inherited, s.streams = true, a.hook, false, e.Outcome.Streams
	if !a.outdated {
		s.endGap(e.At)
	}
	if a.window != nil {
		a.window.began = cmp.Or(a.window.began, e.At) // the time that attaching took must not use it up
		s.dueBy(a.window.ends())
	}
}

func (s *step) fail(err error) {
	if errors.Is(err, proc.ErrGone) {
		return // its exit is on the way
	}
	// After an exec, libc may be yet to come, and the links on it will see its first call.
	if err != hook.ErrNoAllocator {
		s.replace()
	}
	s.skip(err)
}

func (s *step) skip(reason error) {
	s.skipReason, s.gapStart = reason, time.Time{}
	if s.streams {
		s.streams = false
		s.pauseCoverage(s.now)
		s.do(ForgetBlocks{})
	}
}

// replace ends the attachment of a process that runs on, if it has one.
func (s *step) replace() {
	if s.attachment != nil {
		s.detach(Detach{})
		s.do(ForgetBlocks{})
	}
}

// restore detaches, and gives the process its own code back.
func (s *step) restore() {
	action := Detach{Remove: s.carries.Name}
	if s.attachment != nil {
		action.Remove = s.attachment.hook.Name
	}
	if action.Remove != "" {
		s.detach(action)
	}
}

func (s *step) detach(action Detach) {
	s.pauseCoverage(s.now)
	if a := s.attachment; a != nil {
		action.OverBudget = action.OverBudget || a.window != nil
		if a.hook.Traps { // breakpoints go with their links, in children too
			s.carries, s.inherited = hook.Traits{}, false
		}
	}
	s.attachment, s.streams = nil, false
	s.detaches++
	s.do(action)
}

func (e Detached) apply(s *step) {
	s.detaches--
	// Only now is it sure that a child which is forked has no hook to inherit.
	if e.Remove != "" && e.Remove == s.carries.Name && s.attachment == nil {
		s.carries, s.inherited = hook.Traits{}, false
	}
	if e.OverBudget {
		s.windows.Charge(e.CPU, s.now)
	}
	if s.state == Gone && s.attachment == nil {
		s.windUp()
	}
}
