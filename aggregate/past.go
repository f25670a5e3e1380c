package aggregate

import (
	"slices"
	"sort"
	"time"
)

const (
	// Past maxPoints in all, the history keeps fewer moments, down to minMoments. It never leaves out a site.
	maxPoints  = 1 << 17
	minMoments = 8
)

// Past is what a site held over time: a Point for each change, oldest first. It is exact at the
// times of Snapshot.History, and must not be changed.
type Past []Point

// SiteHistory is a site's part of the history.
type SiteHistory struct {
	// Past falls to zero when the process ends. With SnapshotOptions.LiveAtExit, Left then rises by what was live.
	Past, Left Past
}

func newSiteHistory(past, left Past, options SnapshotOptions) *SiteHistory {
	if !options.History || len(past)+len(left) == 0 {
		return nil
	}
	if !options.LiveAtExit {
		left = nil
	}
	return &SiteHistory{slices.Clip(past), slices.Clip(left)}
}

// Point is what a site held from one time on.
type Point struct {
	// At counts from the start of the run.
	At time.Duration
	// Held is its Live or, for pages, its Resident.
	Held Estimate
	// AllocatedVariance bounds the sampling noise of a change between two points.
	AllocatedVariance float64
}

// At returns the point that is in force at a time.
func (p Past) At(at time.Duration) Point {
	if after := sort.Search(len(p), func(i int) bool { return p[i].At > at }); after > 0 {
		return p[after-1]
	}
	return Point{}
}

// Plus returns the past of both sites together.
func (p Past) Plus(other Past) Past {
	if len(p) == 0 {
		return other
	} else if len(other) == 0 {
		return p
	}
	sum := make(Past, 0, len(p)+len(other))
	var a, b Point
	for len(p)+len(other) > 0 {
		takeA := len(other) == 0 || len(p) > 0 && p[0].At <= other[0].At
		takeB := len(p) == 0 || len(other) > 0 && other[0].At <= p[0].At
		if takeA {
			a, p = p[0], p[1:]
		}
		if takeB {
			b, other = other[0], other[1:]
		}
		sum = append(sum, Point{max(a.At, b.At), a.Held.Plus(b.Held), a.AllocatedVariance + b.AllocatedVariance})
	}
	return sum
}

// addPoint adds a point if it says something new. Snapshots share a past, so no point is overwritten.
func (h *Heap) addPoint(past *Past, point Point) {
	last := past.At(point.At)
	if point.Held == last.Held && (point.Held == Estimate{} || point.AllocatedVariance == last.AllocatedVariance) {
		return
	}
	if n := len(*past); n > 0 && (*past)[n-1].At >= point.At {
		*past = slices.Clip((*past)[:n-1])
	}
	*past = append(*past, point)
	h.points++
}

// nextMoment is a time after the last moment, and not after the next.
func (h *Heap) nextMoment() time.Duration { return h.lastTick + 1 }

func (s *site) record(at time.Duration) {
	s.process.heap.addPoint(&s.past, Point{at, s.live.Estimate, s.allocated.Variance})
}

// recordPasts gives each site that has changed a point.
func (h *Heap) recordPasts(now time.Duration) {
	for _, s := range h.active {
		if !s.isPages() {
			s.record(now)
		}
	}
	for p := range h.running {
		if a := p.account; a != nil && a.changed {
			p.recordPages(&p.account.pasts, now, func(s *site) *Past { return &s.past })
			a.changed = false
		}
	}
	if h.points > h.pointsKept+maxPoints/4 {
		h.compactPasts(now)
	}
}

// recordPages records the pages as a snapshot would give them: fitted to the kernel's count.
func (p *Process) recordPages(unsampled *map[*stack]Past, at time.Duration, pastOf func(*site) *Past) {
	h := p.heap
	var sites []*site
	var settled ProcessSnapshot
	for _, s := range p.sites {
		if s.isPages() {
			held := Estimate{Bytes: s.live.Bytes, Variance: s.live.Variance}
			sites, settled.Sites = append(sites, s), append(settled.Sites, Site{Stack: &s.stack.Stack, Resident: held, disowned: s.disowned})
		}
	}
	p.account.settle(&settled, &h.stacks, len(h.running) == 1)
	for i, s := range sites {
		h.addPoint(pastOf(s), Point{At: at, Held: settled.Sites[i].Resident})
	}
	for _, st := range h.stacks.remainders() {
		point, past := Point{At: at}, (*unsampled)[st]
		if i := indexOfStack(settled.Sites[len(sites):], st); i >= 0 {
			point.Held = settled.Sites[len(sites)+i].Resident
		}
		h.addPoint(&past, point)
		setPast(unsampled, st, past)
	}
}

func setPast(pasts *map[*stack]Past, st *stack, past Past) {
	if len(past) == 0 {
		return
	}
	if *pasts == nil {
		*pasts = map[*stack]Past{}
	}
	(*pasts)[st] = past
}

func indexOfStack(sites []Site, st *stack) int {
	return slices.IndexFunc(sites, func(s Site) bool { return s.Stack == &st.Stack })
}

func (t *stackTable) remainders() [4]*stack {
	return [...]*stack{t.beforeAnon, t.unexplainedAnon, t.beforeShared, t.unexplainedShared}
}

// recordLeft notes what a process holds as it exits.
func (p *Process) recordLeft() {
	h := p.heap
	for _, s := range p.sites {
		if !s.isPages() {
			h.addPoint(&s.left, Point{At: h.nextMoment(), Held: s.live.Estimate})
		}
	}
	if p.account != nil {
		p.recordPages(&p.account.lefts, h.nextMoment(), func(s *site) *Past { return &s.left })
	}
}

// recordEnd closes the pasts of a process that has let go of everything.
func (p *Process) recordEnd() {
	h := p.heap
	for _, s := range p.sites {
		if past := s.past.At(h.nextMoment()); past.Held != (Estimate{}) || len(s.left) > 0 {
			h.points++
			s.past = append(s.past, Point{At: h.nextMoment(), AllocatedVariance: s.allocated.Variance})
		}
	}
	if p.account != nil {
		for st, past := range p.account.pasts {
			h.addPoint(&past, Point{At: h.nextMoment()})
			p.account.pasts[st] = past
		}
	}
}

// movePast hands the past of a site that is about to go to the one that takes its place. That of
// pages goes to the bytes that no sample explains.
func (s *site) movePast(into *site) {
	h := s.process.heap
	s.record(h.nextMoment())
	if into != nil {
		into.past, into.left = into.past.Plus(s.past), into.left.Plus(s.left)
	} else if a := s.process.account; a != nil {
		st := h.stacks.unexplainedAnon
		if s.stack.Memory.IsShared() {
			st = h.stacks.unexplainedShared
		}
		setPast(&a.pasts, st, a.pasts[st].Plus(s.past))
		a.changed = true
	}
}

// copyPasts gives the sites of the bytes without a stack their pasts, and adds those that are empty now.
func (a *account) copyPasts(copied *ProcessSnapshot, stacks *stackTable, options SnapshotOptions) {
	for _, st := range stacks.remainders() {
		history := newSiteHistory(a.pasts[st], a.lefts[st], options)
		if history == nil {
			continue
		}
		i := indexOfStack(copied.Sites, st)
		if i < 0 {
			i, copied.Sites = len(copied.Sites), append(copied.Sites, Site{Stack: &st.Stack})
		}
		copied.Sites[i].History = history
	}
}

// compactPasts drops the points that no moment reads, and then moments until the points fit.
func (h *Heap) compactPasts(now time.Duration) {
	for {
		h.points = 0
		for p := range h.all() {
			for _, s := range p.sites {
				s.past, s.left = h.compact(s.past), h.compact(s.left)
			}
			if p.account != nil {
				for st, past := range p.account.pasts {
					p.account.pasts[st] = h.compact(past)
				}
			}
		}
		if h.pointsKept = h.points; h.points <= maxPoints || len(h.history) <= minMoments {
			return
		}
		for keep := max(len(h.history)*3/4, minMoments); len(h.history) > keep; {
			h.thinHistory(now)
		}
	}
}

// compact keeps the last point before each moment, and counts those beyond the first.
func (h *Heap) compact(past Past) Past {
	if len(past) < 2 {
		return past
	}
	kept, next := make(Past, 0, min(len(past), len(h.history)+1)), 0
	for i, point := range past {
		for next < len(h.history) && h.history[next].at < point.At {
			next++
		}
		if i == len(past)-1 || next < len(h.history) && h.history[next].at < past[i+1].At {
			kept = append(kept, point)
		}
	}
	h.points += len(kept) - 1
	return kept
}
