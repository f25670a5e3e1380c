package aggregate

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// When a table passes highWater, idle sites expire until all tables are below lowWater. Sites
	// with live blocks go only when one is full.
	highWater, lowWater = 0.875, 0.75
	// The largest idle sites and the largest live ones may each keep this share of the tables.
	sparedShare = 0.25
)

// candidate is a site that may be evicted.
type candidate struct {
	*site
	worth float64
}

// fullness is the share of the fullest table that so many entries take.
func (h *Heap) fullness(stacks, frames, sites int) float64 {
	return max(float64(stacks)/float64(h.stacks.maxCount), float64(frames)/float64(h.stacks.maxFrames),
		float64(sites)/float64(h.options.MaxSites))
}

func (h *Heap) used() float64 { return h.fullness(h.stacks.count, h.stacks.frames, h.sites) }

// siteFor returns the site for a sample's stack, or else that of Other.
func (p *Process) siteFor(frames []Frame, thread string, now time.Duration) *site {
	if s := p.findSite(frames, "", thread, now); s != nil {
		return s
	}
	return p.owner().forceSite(p.heap.stacks.other)
}

// findSite makes room if need be. It counts a drop if it cannot.
func (p *Process) findSite(frames []Frame, memory Memory, thread string, now time.Duration) *site {
	h := p.heap
	find := func() *site {
		return p.owner().siteOf(h.stacks.intern(frames, memory, h.sites < h.options.MaxSites), thread)
	}
	s := find()
	if s == nil && !h.evictionStalled {
		h.expireIdle(now)
		h.evictLive(now)
		// The history holds stacks too. A round for every sample would free no more than this one.
		h.evictionStalled = h.used() >= highWater
		s = find()
	}
	if s == nil {
		h.drops.stacks++
	}
	return s
}

// expireIdle gives up the least useful sites that have no live blocks.
func (h *Heap) expireIdle(now time.Duration) {
	if h.used() < highWater {
		return
	}
	for len(h.exited) > 0 && h.sites > int(lowWater*float64(h.options.MaxSites)) {
		h.foldOldest()
	}
	idle := h.candidates(false, func(s *site) float64 { return s.worth(now) })
	for _, c := range slices.Backward(idle) {
		if h.used() <= lowWater {
			return
		}
		h.expire(c.site, c.process)
	}
}

// evictLive gives up the smallest sites that have live blocks, and moves those to Other.
//
// A slow leak is small when it is new, and could be evicted in every round. So, as in the
// Space-Saving algorithm, a new site is credited with the worth of the last one evicted, which is
// about the most that it can have lost. One that grows faster than that credit stays.
func (h *Heap) evictLive(now time.Duration) {
	if h.used() < highWater {
		return
	}
	live := h.candidates(true, func(s *site) float64 { return s.live.Bytes })
	for i, c := range live {
		live[i].worth = c.credit + c.site.worth(now)
	}
	slices.SortFunc(live, byWorth)
	losers := map[*Process]struct{}{}
	for _, c := range slices.Backward(live) {
		if h.used() <= lowWater {
			break
		}
		h.credit = max(h.credit, c.worth)
		h.drops.stacks += uint64(c.live.blocks)
		losers[c.process] = struct{}{}
		if c.isPages() { // which then count as unexplained
			h.pages -= c.live.blocks
			c.live = tally{}
		} else {
			c.moveLive(c.process.forceSite(h.stacks.other))
		}
		// Not to Other, where a scraper of totals would count the allocated bytes again.
		h.expire(c.site, c.process)
	}
	for p := range losers {
		maps.DeleteFunc(p.pages, func(_ uint64, b block) bool { return b.site.live.blocks == 0 })
		other := p.sites[siteKey{stack: h.stacks.other}]
		for key, b := range p.blocks {
			if b.site.live.blocks == 0 {
				b.site = other
				p.blocks[key] = b
			}
		}
	}
}

// candidates returns the live or the idle sites, the largest first, less those that are spared.
func (h *Heap) candidates(live bool, worth func(*site) float64) []candidate {
	var all []candidate
	for p := range h.all() {
		for _, s := range p.sites {
			if st := s.stack; (s.live.blocks > 0) == live && st != h.stacks.expired && st != h.stacks.lost && st != h.stacks.other {
				all = append(all, candidate{s, worth(s)})
			}
		}
	}
	slices.SortFunc(all, byWorth)
	frames := 0
	for i, c := range all {
		frames += len(c.stack.Frames)
		if h.fullness(i+1, frames, i+1) > sparedShare {
			return all[i:]
		}
	}
	return nil
}

func byWorth(a, b candidate) int { return cmp.Compare(b.worth, a.worth) }

// worth is what a site holds, or held at the exit, and what it allocated, which fades while it is idle.
func (s *site) worth(now time.Duration) float64 {
	held := s.live.Bytes
	if s.ending != nil {
		held += s.ending.live.Bytes
	}
	return held + (s.allocated.Bytes-min(held, s.allocated.Bytes))/(1+max(now-s.changed, 0).Seconds())
}

// moveLive gives the live bytes of s to another site of its process. The caller moves the blocks.
func (s *site) moveLive(into *site) {
	s.savePeaks()
	into.savePeaks()
	into.touch(max(into.changed, s.changed))
	into.live = tally{into.live.Plus(s.live.Estimate), into.live.blocks + s.live.blocks}
	into.young += s.young
	into.lastLive += s.lastLive
	into.growth += s.growth
	s.live, s.young, s.lastLive, s.growth = tally{}, 0, 0, 0
}
