package tracker

import (
	"time"

	"github.com/allocprof/allocprof/internal/engine/budget"
)

// The events of the budget.
type (
	// Charged is what the process's hooks have cost it since the last one.
	Charged struct{ Cost time.Duration }
	// CutOff says that its attachment has used its allowance. One that comes during an Update is
	// ignored, and must be sent again.
	CutOff struct{}
	// ChildCharged is what hooks have cost a short-lived child, which counts against its parent's budget.
	ChildCharged struct{ Cost time.Duration }
	// InjectionRequested says that the user has asked for a hook that does not trap.
	InjectionRequested struct{}
)

// The parent may never call its allocator, so no trap would cut it off.
func (e ChildCharged) apply(s *step) {
	if _, limited := s.allowance(); !limited {
		return
	}
	Charged(e).apply(s)
	if allowance, _ := s.allowance(); allowance <= 0 {
		CutOff{}.apply(s)
	}
}

func (InjectionRequested) apply(s *step) { s.dueBy(s.now) }

func (e Charged) apply(s *step) {
	s.meter.Charge(s.now, e.Cost)
	if s.attachment == nil {
		return
	}
	if w := s.attachment.window; w != nil {
		w.cost += e.Cost
	}
	if allowance, limited := s.allowance(); limited {
		s.do(Limit{allowance})
	}
}

// allowance lets the kernel's count of traps, and not a timer, end an attachment that turns busy.
// A hook that does not trap keeps to the budget by thinning.
func (s *step) allowance() (allowance time.Duration, limited bool) {
	switch a := s.attachment; {
	case s.budget == 0 || a == nil || !a.hook.Traps:
		return 0, false
	case a.window != nil:
		return a.window.allowance - a.window.cost, true
	case a.upgradable:
		return s.budget.AllowanceBeforeInjection(&s.meter, s.now), true
	}
	return s.budget.Allowance(&s.meter, s.now), true
}

func (CutOff) apply(s *step) {
	a := s.attachment
	if a == nil || s.state == Attaching {
		return
	}
	if a.window != nil {
		s.endWindow()
		return
	}
	s.detach(Detach{OverBudget: true})
	s.do(ForgetBlocks{})
	s.load, s.due = windowed, s.now
	if a.upgradable {
		s.load, s.gapStart = busy, s.now
	}
}

func (w *window) ends() time.Time { return w.began.Add(budget.WindowLength) }

func (s *step) windowIsOver() bool {
	return s.isLive() && s.attachment.window != nil && !s.now.Before(s.attachment.window.ends())
}

// windowMayStart plans another try if it may not.
func (s *step) windowMayStart() bool {
	wait := max(s.windows.Next().Sub(s.now), 0)
	if s.detaches > 0 || wait > 0 || s.budget.WindowAllowance(&s.meter, s.now) == 0 {
		s.due = s.now.Add(wait + s.config.Pause())
		return false
	}
	s.windows.Open(s.now)
	return true
}

func (s *step) endWindow() {
	w, length := s.attachment.window, s.now.Sub(later(s.attachment.window.began, s.attachment.asked))
	s.detach(Detach{})
	s.due = s.now.Add(s.config.Pause())
	if s.budget.EndWindow(&s.meter, w.cost, length) {
		s.load, s.due = calm, s.now
	}
}
