// Package budget decides how much a process's hook may still cost, and when a process that is too
// hot to follow gets its next window. It does no I/O and reads no clock.
package budget

import (
	"math/rand/v2"
	"time"
)

const (
	// Span is the time over which the budget holds.
	Span = 10 * time.Second
	// WindowLength ends a window that has not used its allowance by then.
	WindowLength = time.Second

	// The rest of the budget pays for the time that probes take to come off, and for error in the
	// estimate.
	usable = 0.65
	// A window may take this part of the budget, so that several fit in a Span.
	windowPart = 0.25
	meanPause  = 3 * time.Second
	// A process is followed again after so many windows in a row at under quietPart of its budget.
	// Windows probe no frees, so following costs about twice what they do.
	quietWindows = 2
	quietPart    = 0.15
)

// Meter holds what a process has paid in the last Span. The zero Meter is empty.
type Meter struct {
	charges []charge
	quiet   int
}

type charge struct {
	at   time.Time
	cost time.Duration
}

// Charge records a cost that arose at or before now.
func (m *Meter) Charge(now time.Time, cost time.Duration) {
	for len(m.charges) > 0 && now.Sub(m.charges[0].at) >= Span {
		m.charges = m.charges[1:]
	}
	if cost > 0 {
		m.charges = append(m.charges, charge{now, cost})
	}
}

// Spent returns the cost of the Span up to now.
func (m *Meter) Spent(now time.Time) (sum time.Duration) {
	for _, c := range m.charges {
		if now.Sub(c.at) < Span {
			sum += c.cost
		}
	}
	return sum
}

// Share is the part of one core that hooks may take from a process. Zero sets no limit.
type Share float64

func (s Share) of(d time.Duration, part float64) time.Duration {
	return time.Duration(float64(s) * part * float64(d))
}

// Allowance returns what the process may spend from now, however fast, and stay within every Span.
func (s Share) Allowance(m *Meter, now time.Time) time.Duration {
	return s.of(Span, usable) - m.Spent(now)
}

// AllowanceBeforeInjection leaves room for the burst with which the inline hook may begin.
func (s Share) AllowanceBeforeInjection(m *Meter, now time.Time) time.Duration {
	return s.of(Span, usable/2) - m.Spent(now)
}

// WindowAllowance returns what a window that starts now may spend; 0 if it must wait.
func (s Share) WindowAllowance(m *Meter, now time.Time) time.Duration {
	if whole := s.of(Span, windowPart); whole <= s.Allowance(m, now) {
		return whole
	}
	return 0
}

// Pause draws the time to the next window. It has no memory, so no periodic program can stay in
// step with it.
func Pause() time.Duration { return time.Duration(rand.ExpFloat64() * float64(meanPause)) }

// EndWindow notes what a window cost, and reports whether the process is quiet enough to follow.
func (s Share) EndWindow(m *Meter, cost, length time.Duration) bool {
	if m.quiet++; cost > s.of(length, quietPart) {
		m.quiet = 0
	}
	if m.quiet < quietWindows {
		return false
	}
	m.quiet = 0
	return true
}

// SampleRate lowers a limit on samples a second, 0 for none, so that they take at most a third of
// the budget. A burst and the fast path have the rest.
func (s Share) SampleRate(limit int, perSample time.Duration) int {
	affordable := max(int(s.of(time.Second, 1.0/3)/perSample), 1)
	if s == 0 || limit != 0 && limit < affordable {
		return limit
	}
	return affordable
}
