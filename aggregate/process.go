package aggregate

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// BlockKey names a live block of a process. Stamp tells apart blocks that had the same address.
type BlockKey struct{ Address, Stamp uint64 }

// Allocation is one sampled call of the allocator.
type Allocation struct {
	Key  BlockKey
	Size uint64
	// Probability is the chance that the call had of being sampled, above 0 and at most 1.
	// Any other value counts as 1.
	Probability float64
	// Frames is the stack, leaf first. It is not kept.
	Frames []Frame
	// Thread is the name of the thread that made the call, if known.
	Thread string
	// Time is when the call was made; zero means now.
	Time time.Time
	// MovedFrom is set by a realloc. That block is freed, and the new one keeps its ID and birth.
	MovedFrom BlockKey
	// Untracked is set when the block's free will not be seen. It counts as allocated only.
	Untracked bool
	// Thinned is set if thinning has lowered Probability.
	Thinned bool
}

// Process is one program's heap, from Heap.Start to Exit or Exec. The zero Process is alone in a
// Heap of its own.
type Process struct {
	adopt  sync.Once
	heap   *Heap
	info   ProcessInfo
	serial uint64
	sites  map[siteKey]*site
	blocks map[BlockKey]block
	live   gauge
	// certainBytes is the size of its live sampled blocks. It keeps its value after the exit.
	certainBytes float64
	// smallLive is the live bytes in blocks below maxSmallBlock, and smallPeak its maximum.
	smallLive, smallPeak float64
	// anonPageCount is how many pages of AnonMemory it has added, and checkedAnonPageCount is that at the last search for blocks in them.
	anonPageCount, checkedAnonPageCount int
	// maxThinnedWeights has the most bytes that a thinned sample has stood for.
	maxThinnedWeights map[callSite]float64
	// threads has the names of threads and pools that its sites may have.
	threads map[string]bool
	// hasHeld is set from its first live block, until all are forgotten.
	hasHeld bool
	pages   map[uint64]block
	account *account
	// measured is set if it has ever had an account.
	measured bool
	// clocked is set once it is ticked, which goes back to the Heap's firstTick.
	clocked   bool
	firstTick uint64

	started, endTime time.Duration
	// cost is the CPU time that hooks have taken from it, and lasted how long it ran, once it has ended.
	cost, lasted time.Duration
	// ticks counts those that the process has lived through.
	ticks      uint64
	coverage   Coverage
	rates      rateClock
	ended      bool
	exitStatus ExitStatus
	// liveSince is when it last stopped being Partial, or 0.
	liveSince time.Duration
	// meteredCost is the part of cost that arose during meteredCPU of its own CPU time.
	meteredCost, meteredCPU time.Duration
	// gone is set once its sites have moved to a record.
	gone bool
	// folded is, for a record, the number of processes that it sums up.
	folded int
}

// home returns the process's Heap.
func (p *Process) home() *Heap {
	p.adopt.Do(func() {
		if p.heap == nil {
			New(Options{}).run(p)
		}
	})
	return p.heap
}

// lock locks the process's Heap, and returns it.
func (p *Process) lock() *Heap {
	h := p.home()
	h.lock()
	return h
}

// Update changes what is known of the process. Turning Partial forgets its live blocks.
func (p *Process) Update(info ProcessInfo) {
	p.lock()
	defer p.heap.mu.Unlock()
	if info.Partial && !p.info.Partial && !p.ended {
		p.forgetBlocks()
		p.blocks = map[BlockKey]block{}
	}
	if p.info.Partial && !info.Partial {
		p.liveSince = p.heap.now()
	}
	p.info = info
}

// Alloc records a sampled allocation. It allocates no memory for a stack that the process has used.
func (p *Process) Alloc(a Allocation) {
	a.Frames = knownFrames(a.Frames)
	h := p.lock()
	defer h.mu.Unlock()
	now := h.since(a.Time)
	b := block{size: a.Size, probability: validProbability(a.Probability), born: now, placed: now, bornTick: h.ticks}
	if a.MovedFrom != (BlockKey{}) {
		if old, ok := p.take(a.MovedFrom); ok {
			old.site.recordLifetime(&old, now-old.placed, now)
			b.id, b.born, b.bornTick = old.id, old.born, old.bornTick
		}
	}
	b.site = p.siteFor(a.Frames, a.Thread, now)
	b.site.count(b.weight(), now)
	b.thinned = a.Thinned
	b.site.recordThinning(&b)

	// If the key is still live, its free was missed.
	p.take(a.Key)
	switch {
	case a.Untracked || p.info.Partial || p.ended:
	case h.blocks >= h.options.MaxBlocks:
		h.drops.blocks++
	default:
		if b.id == 0 {
			h.lastBlock++
			b.id = h.lastBlock
		}
		p.blocks[a.Key] = b
		b.site.hold(&b)
	}
}

// knownFrames ends a stack with Truncated where it is empty, or at a frame without a file.
func knownFrames(frames []Frame) []Frame {
	known := slices.IndexFunc(frames, func(f Frame) bool { return f.File == nil })
	if known < 0 && len(frames) > 0 {
		return frames
	}
	return append(slices.Clone(frames[:max(known, 0)]), Truncated)
}

// Free records that a block was freed. An unknown key is ignored.
func (p *Process) Free(key BlockKey, at time.Time) {
	p.lock()
	defer p.heap.mu.Unlock()
	if b, ok := p.take(key); ok {
		now := p.heap.since(at)
		b.site.recordLifetime(&b, now-b.born, now)
	}
}

// Lose counts allocations whose samples were lost, under the Lost stack. They are never live.
func (p *Process) Lose(lost Estimate) {
	p.lock()
	defer p.heap.mu.Unlock()
	if lost.Bytes > 0 || lost.Objects > 0 {
		p.owner().forceSite(p.heap.stacks.lost).count(lost, p.heap.now())
	}
}

// Keys returns the keys of the live blocks, in no order.
func (p *Process) Keys() []BlockKey {
	p.lock()
	defer p.heap.mu.Unlock()
	return slices.AppendSeq(make([]BlockKey, 0, len(p.blocks)), maps.Keys(p.blocks))
}

// Retain drops the live blocks that keep rejects, as blocks whose free was missed: no lifetime is
// recorded. The Heap is not locked while keep runs.
func (p *Process) Retain(keep func(BlockKey) bool) {
	missed := slices.DeleteFunc(p.Keys(), keep)
	p.lock()
	defer p.heap.mu.Unlock()
	for _, key := range missed {
		p.take(key)
	}
	p.hasHeld = len(p.blocks) > 0
	if !p.hasHeld {
		p.smallPeak = 0
	}
}

// Exit ends the process, and keeps the totals of what was live for SnapshotOptions.LiveAtExit.
func (p *Process) Exit() { p.end(true) }

// Exec ends the process like Exit, but its blocks are not live in any snapshot.
func (p *Process) Exec() {
	p.SetExitStatus(ExitStatus{Kind: Execed})
	p.end(false)
}

func (p *Process) end(keepLive bool) {
	h := p.lock()
	defer h.mu.Unlock()
	if p.ended {
		return
	}
	p.endTime = h.now()
	p.lasted = p.endTime - p.started
	if keepLive {
		for _, g := range []*gauge{&p.live, &h.live} {
			if g.exceedsPeak() {
				g.markPeak(p.endTime)
			}
		}
		if p.account != nil {
			p.account.finalBlocks = p.measureBlockResidency()
		}
		ages := p.ages(p.endTime)
		for _, s := range p.sites {
			if evidence := s.evidence(); evidence != nil || ages[s] != nil {
				s.ending = &ending{s.live.Estimate, *cmp.Or(ages[s], &Histogram{}), evidence}
			}
		}
		p.recordLeft()
	}
	p.ended = true
	p.forgetBlocks()
	for _, b := range p.pages {
		b.site.letGo(&b)
	}
	p.pages = nil
	p.recordEnd()
	delete(h.running, p)
	h.usage.add(p.account, -1)
	if !keepLive {
		p.forgetPages()
	}
	if h.exited = append(h.exited, p); len(h.exited) > h.options.MaxExited {
		h.foldOldest()
	}
}

// forgetBlocks drops all live blocks, without letting that look like a shrinking heap.
func (p *Process) forgetBlocks() {
	for _, b := range p.blocks {
		b.site.letGo(&b)
	}
	p.blocks, p.hasHeld, p.smallPeak = nil, false, 0
	for _, s := range p.sites {
		if !s.isPages() {
			s.young, s.lastLive, s.growth, s.trend = 0, 0, 0, trend{}
		}
	}
}

// take removes a live block.
func (p *Process) take(key BlockKey) (block, bool) {
	b, ok := p.blocks[key]
	if ok {
		delete(p.blocks, key)
		b.site.letGo(&b)
	}
	return b, ok
}

// owner returns where the process's bytes count, as a sample may arrive after it has been folded.
func (p *Process) owner() *Process {
	if p.gone {
		return p.heap.recordFor(p.info)
	}
	return p
}

// siteOf returns a thread's site at a stack, or nil if the stack or the site has no room.
func (p *Process) siteOf(st *stack, thread string) *site {
	if s := p.sites[siteKey{st, thread}]; s != nil || st == nil {
		return s
	}
	key := siteKey{st, p.threadFor(thread)}
	if s := p.sites[key]; s != nil || p.heap.sites >= p.heap.options.MaxSites {
		return s
	}
	return p.addSite(key)
}

// forceSite ignores the limit on sites, and has no thread. It is for the markers.
func (p *Process) forceSite(st *stack) *site { return p.forceThreadSite(siteKey{stack: st}) }

// forceThreadSite is forceSite for a site that replaces another.
func (p *Process) forceThreadSite(key siteKey) *site {
	if s := p.sites[key]; s != nil {
		return s
	}
	return p.addSite(key)
}

func (p *Process) addSite(key siteKey) *site {
	s := &site{process: p, stack: key.stack, thread: key.thread, credit: p.heap.credit}
	p.sites[key] = s
	p.heap.sites++
	key.stack.refs++
	return s
}
