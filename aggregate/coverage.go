package aggregate

import "time"

// Coverage says for how many seconds a process was sampled, of those that it ran. It is zero
// where that is not known, which counts as wholly covered.
//
// It does not hold Durations, which the sum over a large host would overflow within weeks.
type Coverage struct{ Sampled, Elapsed float64 }

// Share is the part of the time that was sampled, from 0 to 1.
func (c Coverage) Share() float64 {
	if c.Elapsed <= 0 {
		return 1
	}
	return min(max(c.Sampled/c.Elapsed, 0), 1)
}

// Plus returns the coverage of both c and other.
func (c Coverage) Plus(other Coverage) Coverage {
	return Coverage{c.Sampled + other.Sampled, c.Elapsed + other.Elapsed}
}

// Coverage sums that of all processes.
func (s *Snapshot) Coverage() (total Coverage) {
	for _, p := range s.Processes {
		total = total.Plus(p.Coverage)
	}
	return total
}

// Cover reports for how long the program has been sampled, of the time since it was found. Rates
// divide by the time sampled, so call it before each Tick, and before Exit or Exec. A process for
// which it is never called counts as sampled all the time.
func (p *Process) Cover(sampled, elapsed time.Duration) {
	h := p.lock()
	defer h.mu.Unlock()
	p.startClock()
	if p.ended {
		return
	}
	before := p.coverage
	p.coverage.Sampled = max(sampled.Seconds(), before.Sampled)
	p.coverage.Elapsed = max(elapsed.Seconds(), before.Elapsed, p.coverage.Sampled)
	added := Coverage{p.coverage.Sampled - before.Sampled, p.coverage.Elapsed - before.Elapsed}
	for cursor := range h.cursors {
		cursor.coverage[p] = cursor.coverage[p].Plus(added)
	}
}

// Charge adds to the CPU time that hooks have cost the process.
func (p *Process) Charge(cost time.Duration) {
	h := p.lock()
	defer h.mu.Unlock()
	p.cost += cost
}

// MeterCPU records that hooks took cost out of cpu, an interval of the process's own CPU time.
func (p *Process) MeterCPU(cost, cpu time.Duration) {
	h := p.lock()
	defer h.mu.Unlock()
	p.meteredCost += cost
	p.meteredCPU += cpu
}

// getCPURatio returns cost as a share of cpu, or 0 if cpu is 0.
func getCPURatio(cost, cpu time.Duration) float64 {
	if cpu <= 0 {
		return 0
	}
	return min(cost.Seconds()/cpu.Seconds(), 1)
}

func (p *Process) meanCost(now time.Duration) float64 {
	lasted := p.lasted
	if !p.ended {
		lasted = now - p.started
	}
	return min(p.cost.Seconds()/max(lasted, time.Millisecond).Seconds(), 1)
}
