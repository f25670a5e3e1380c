package aggregate

import (
	"math"
	"slices"
	"time"
)

const (
	// rateWindow is the time constant of AllocRate and Growth.
	rateWindow = 10 * time.Second
	// restAfter is how long a site without blocks stays active. Its rates have then all but decayed.
	restAfter = 8 * rateWindow
	// tidyTicks is the number of ticks between two rounds of expiry, which visit every site.
	tidyTicks = 5
)

// Tick moves rates, leak trends, the history and expiry on. Call it about once a second.
// Its cost grows with the number of sites that have live blocks or have changed lately.
func (h *Heap) Tick() {
	h.lock()
	defer h.mu.Unlock()
	now := h.now()
	elapsed := now - h.lastTick
	if elapsed <= 0 {
		return
	}
	h.clocked = slices.DeleteFunc(h.clocked, func(p *Process) bool { return p.ended })
	for _, p := range h.clocked {
		p.tick(now, elapsed)
	}
	h.active = slices.DeleteFunc(h.active, func(s *site) bool {
		p := s.process
		if p.ended || p.sites[s.key()] != s {
			return true
		}
		s.tick(elapsed)
		if idle := p.rates.watched - s.changed; s.live.blocks == 0 && idle > restAfter && idle > elapsed {
			s.active, s.allocRate, s.growth, s.trend.levels = false, 0, 0, nil
		}
		return !s.active
	})
	h.ticks++
	h.lastTick, h.evictionStalled = now, false
	h.remember(now)
	if h.ticks%tidyTicks == 0 {
		if h.options.Retention > 0 {
			h.expireOld(now - h.options.Retention)
		}
		h.expireIdle(now)
	}
}

// rateClock turns a process's moving averages, which are by the wall clock, into rates over the
// time that was sampled.
type rateClock struct {
	// ticks counts those in the averages, and weight is that of the last.
	ticks, weight float64
	// share is the moving average of the part of each tick that was sampled.
	share float64
	// lastSampled is Coverage.Sampled at the last tick.
	lastSampled float64
	// watched is the last tick that could show a site to be idle, which none between windows can.
	watched time.Duration
	// inWindows is Partial at the last tick.
	inWindows, restarted bool
}

func (c *rateClock) perSampledSecond(average float64) float64 {
	if c.share <= 0 {
		return 0
	}
	return average / c.share
}

// startClock is put off until a process has a rate to keep, as most on a host never do.
func (p *Process) startClock() {
	h := p.heap
	if p.clocked || p.ended {
		return
	}
	p.clocked, p.ticks, h.clocked = true, uint64(h.ticks-p.firstTick), append(h.clocked, p)
	if p.ticks > 0 {
		p.rates = rateClock{ticks: float64(p.ticks), share: 1, watched: h.lastTick, inWindows: p.info.Partial}
	}
}

func (p *Process) tick(now, elapsed time.Duration) {
	p.ticks++
	c, seconds := &p.rates, elapsed.Seconds()
	sampled := p.coverage.Sampled - c.lastSampled
	switch {
	case p.coverage == Coverage{}:
		sampled = seconds
	case c.lastSampled == 0:
		// The first report may reach back to before the process was in the model.
		sampled = min(sampled, seconds)
	}
	c.lastSampled = p.coverage.Sampled
	if sampled > 0 || !p.info.Partial {
		c.watched = now
	}
	// The averages start again with the first window. Seconds of a quiet past would
	// otherwise outweigh the milliseconds of each window for a minute.
	if c.inWindows && !c.restarted && sampled > 0 {
		c.ticks, c.restarted = 0, true
	}
	c.inWindows = p.info.Partial
	c.restarted = c.restarted && c.inWindows
	c.ticks++
	// At first this is the plain mean, as a decay from zero would weigh the first tick too much.
	c.weight = max(1-math.Exp(-seconds/rateWindow.Seconds()), 1/c.ticks)
	c.share += c.weight * (sampled/seconds - c.share)
}

func (s *site) tick(elapsed time.Duration) {
	weight := s.process.rates.weight
	s.allocRate += weight * ((s.allocated.Bytes-s.lastAllocated)/elapsed.Seconds() - s.allocRate)
	s.growth += weight * ((s.live.Bytes-s.lastLive)/elapsed.Seconds() - s.growth)
	s.lastAllocated, s.lastLive = s.allocated.Bytes, s.live.Bytes
	s.trend.push(float32(max(math.Round(s.live.Bytes-s.young), 0)), s.process.ticks)
	s.young = 0
}
