package engine

import (
	"time"

	"github.com/allocprof/allocprof/internal/engine/budget"
)

// cpuMeter relates the overhead in a process to the process's own CPU time, which includes that overhead.
type cpuMeter struct {
	// clock is the last reading of the process's CPU clock. It is valid if started is set.
	clock   time.Duration
	started bool
	// hookCost and pageCost are the overhead since that reading.
	hookCost, pageCost time.Duration
	// recentCost and recentCPU cover the same intervals, within the last budget.Span.
	recentCost, recentCPU budget.Meter
}

// getRecentRatio returns the hook's share of the process's recent CPU time, or 0 if that is unknown.
func (m *cpuMeter) getRecentRatio(now time.Time) float64 {
	cpu := m.recentCPU.Spent(now)
	if cpu == 0 {
		return 0
	}
	return min(float64(m.recentCost.Spent(now))/float64(cpu), 1)
}

// meterCPU reads the process's CPU clock. Overhead after the last successful reading is in no ratio.
func (e *Engine) meterCPU(p *process) {
	if p.handle == nil || e.closing {
		return
	}
	clock, err := p.handle.CPUTime()
	if err != nil {
		return // it has been reaped
	}
	m, now := &p.cpu, time.Now()
	if elapsed := clock - m.clock; m.started && elapsed >= 0 {
		m.recentCost.Charge(now, m.hookCost)
		m.recentCPU.Charge(now, elapsed)
		e.totals.meteredCost += m.hookCost + m.pageCost
		e.totals.meteredCPU += elapsed
		if p.model != nil {
			p.model.MeterCPU(m.hookCost, elapsed)
		}
	}
	m.clock, m.started, m.hookCost, m.pageCost = clock, true, 0, 0
}
