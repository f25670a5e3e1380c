package budget

import "time"

const (
	// windowCPU is the share of a core that allocprof spends on opening and closing windows. Each
	// makes the kernel visit every process that maps the file, so on a large host they are rarer.
	windowCPU Share = 0.0025

	// pageCPU is the share that it spends on reading pagemap, after pageBurst. One page takes pageCost.
	pageCPU   Share = 0.001
	pageBurst       = time.Second
	pageCost        = time.Microsecond
)

func (s Share) timeToPay(cpu time.Duration) time.Duration {
	return time.Duration(float64(cpu) / float64(s))
}

// cpuLimiter holds when the CPU time that allocprof has spent on one kind of work is paid off.
type cpuLimiter struct{ paidAt time.Time }

func (l *cpuLimiter) add(cpu time.Duration, share Share, now time.Time) {
	if l.paidAt.Before(now) {
		l.paidAt = now
	}
	l.paidAt = l.paidAt.Add(share.timeToPay(cpu))
}

// WindowPace spreads the CPU time that windows and cut-offs take.
type WindowPace struct {
	cpuLimiter
	lastCPU time.Duration
	opened  time.Time
}

// Open notes that a window begins.
func (w *WindowPace) Open(now time.Time) { w.opened = now }

// Charge notes the CPU time of a window or a cut-off that has ended.
func (w *WindowPace) Charge(cpu time.Duration, now time.Time) {
	w.add(cpu, windowCPU, now)
	w.lastCPU = cpu
}

// Next returns when a window may begin. It also counts one that is still open, at the price of the
// last. However many cut-offs there are, windows go on at a quarter of their pace.
func (w *WindowPace) Next() time.Time {
	one := windowCPU.timeToPay(w.lastCPU)
	return w.opened.Add(min(max(w.paidAt.Sub(w.opened), one), 4*one))
}

// PagePace spreads the CPU time that it takes to check which sampled pages are still resident.
type PagePace struct{ cpuLimiter }

// Charge notes the CPU time of a check.
func (p *PagePace) Charge(cpu time.Duration, now time.Time) { p.add(cpu, pageCPU, now) }

// Allowance returns how many pages may be checked now. It is never over a quarter of the burst, so that no check takes long.
func (p *PagePace) Allowance(now time.Time) int {
	owed := pageCPU.of(max(p.paidAt.Sub(now), 0), 1)
	return int(min(max(pageBurst-owed, 0), pageBurst/4) / pageCost)
}
