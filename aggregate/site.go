package aggregate

import (
	"math"
	"time"
)

// tally is the sum of a changing set of blocks.
type tally struct {
	Estimate
	blocks int
}

func (t *tally) add(weight Estimate) {
	t.Estimate = t.Plus(weight)
	t.blocks++
}

func (t *tally) remove(weight Estimate) {
	// Rounding would leave a remainder, which reads as a leak.
	if t.blocks--; t.blocks == 0 {
		t.Estimate = Estimate{}
		return
	}
	t.Bytes = max(t.Bytes-weight.Bytes, 0)
	t.Objects = max(t.Objects-weight.Objects, 0)
	t.Variance = max(t.Variance-weight.Variance, 0)
}

// gauge is a tally that knows when it was highest. Each new peak starts an epoch.
//
// The maximum of a noisy estimate is biased upwards, and one thinned sample of a short-lived block may
// stand for gigabytes. So the peak is where the estimate, less two standard deviations of thinning, was highest.
type gauge struct {
	tally
	// thinned is the part of the tally that is thinned samples.
	thinned tally
	// peak is the estimate at peakTime, and peakScore the lower bound that made it the peak.
	peak, peakScore float64
	peakTime        time.Duration
	epoch           uint64
}

// peakTolerance keeps rounding from making a new peak of an equal one.
const peakTolerance = 0.5

func (g *gauge) addBlock(b *block) {
	g.add(b.weight())
	if b.thinned {
		g.thinned.add(b.weight())
	}
	g.updatePeak(b.placed)
}

func (g *gauge) removeBlock(b *block, getTime func() time.Duration) {
	g.remove(b.weight())
	if b.thinned {
		g.thinned.remove(b.weight())
		g.updatePeak(getTime())
	}
}

func (g *gauge) updatePeak(now time.Duration) {
	if score := g.Bytes - 2*math.Sqrt(g.thinned.Variance); score > g.peakScore+peakTolerance {
		g.peakScore = score
		g.markPeak(now)
	}
}

func (g *gauge) markPeak(now time.Duration) {
	g.peak, g.peakTime = g.Bytes, now
	g.epoch++
}

// exceedsPeak reports whether thinned samples put the estimate above the peak, which it then replaces in a snapshot.
func (g *gauge) exceedsPeak() bool { return g.Bytes > g.peak+peakTolerance }

func (g *gauge) getPeakTime(now time.Duration) time.Duration {
	if g.exceedsPeak() {
		return now
	}
	return g.peakTime
}

// peakMark holds a site's part of a gauge's peak. A new peak copies nothing: a site that has not
// changed in this epoch still has what it had at the peak, and saves it just before it changes.
type peakMark struct {
	epoch uint64
	live  Estimate
}

func (m *peakMark) update(g *gauge, live Estimate) Estimate {
	if m.epoch != g.epoch {
		*m = peakMark{g.epoch, live}
	}
	return m.live
}

// site is what one thread of a process allocated at one stack.
type site struct {
	// copied, unhooked and disowned are the bytes of such pages.
	copied, unhooked, disowned float64
	process                    *Process
	stack                      *stack
	thread                     string
	allocated                  Estimate
	live                       tally
	// writesBlocks is set for a site of AnonMemory whose pages lie in live blocks.
	writesBlocks bool
	// sizeClasses has a bit for the callSite.sizeClass of each of its samples.
	sizeClasses       uint64
	shortLived        Estimate
	freed             Histogram
	heapPeak, ownPeak peakMark
	changed           time.Duration
	// credit is the Heap's when the site was added.
	credit float64
	// ending is set if blocks were live here when the process exited.
	ending *ending
	// past and left are as in Site.
	past, left Past

	// The rest serves Tick.
	active bool
	// young is the part of live that was born since the last tick.
	young                   float64
	lastAllocated, lastLive float64
	allocRate, growth       float64
	trend                   trend
}

// ending is what a site's blocks were when their process exited.
type ending struct {
	live     Estimate
	ages     Histogram
	evidence *evidence
}

// block is a live sampled block, or a resident sampled page.
type block struct {
	copied, unhooked, premapped, thinned bool
	site                                 *site
	// address is only for pages. That of a block is in its key.
	id, size, address uint64
	probability       float64
	// placed is later than born if a realloc has moved the block.
	born, placed time.Duration
	bornTick     uint64
}

func (b *block) weight() Estimate { return weigh(b.size, b.probability) }

// savePeaks must precede every change of s.live.
func (s *site) savePeaks() {
	s.heapPeak.update(&s.process.heap.live, s.live.Estimate)
	s.ownPeak.update(&s.process.live, s.live.Estimate)
}

func (s *site) touch(now time.Duration) {
	s.process.startClock()
	s.changed = now
	if h := s.process.heap; !s.active && !s.process.ended {
		s.active = true
		h.active = append(h.active, s)
	}
}

func (s *site) count(weight Estimate, now time.Duration) {
	h := s.process.heap
	s.touch(now)
	s.allocated = s.allocated.Plus(weight)
	h.allocated += weight.Bytes
	for cursor := range h.cursors {
		cursor.pending[s] = cursor.pending[s].Plus(weight)
	}
}

func (s *site) hold(b *block) {
	h, weight := s.process.heap, b.weight()
	s.savePeaks()
	s.live.add(weight)
	if b.bornTick == h.ticks {
		s.young += weight.Bytes
	}
	if s.isPages() {
		h.pages++
		s.countPage(b, weight.Bytes)
		return
	}
	s.process.hasHeld = true
	s.process.certainBytes += float64(b.size)
	s.process.countSmallBlock(b, weight.Bytes)
	s.process.live.addBlock(b)
	h.live.addBlock(b)
	h.blocks++
}

func (s *site) letGo(b *block) {
	h, weight := s.process.heap, b.weight()
	s.savePeaks()
	s.live.remove(weight)
	if b.bornTick == h.ticks {
		s.young -= weight.Bytes
	}
	if s.isPages() {
		h.pages--
		s.countPage(b, -weight.Bytes)
		return
	}
	if !s.process.ended {
		s.process.certainBytes -= float64(b.size)
	}
	s.process.countSmallBlock(b, -weight.Bytes)
	s.process.live.removeBlock(b, h.now)
	h.live.removeBlock(b, h.now)
	h.blocks--
}

func (s *site) recordLifetime(b *block, lifetime, now time.Duration) {
	s.touch(now)
	weight := b.weight()
	s.freed.add(lifetime, weight.Bytes)
	if lifetime < ShortLife {
		s.shortLived = s.shortLived.Plus(weight)
	}
}
