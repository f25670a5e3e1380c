package aggregate

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"sort"
	"strings"
)

const (
	// maxSmallBlock is glibc's default threshold for mmap. An allocator keeps the pages of a smaller
	// block after its free, and may unmap those of a larger one.
	maxSmallBlock = 128 << 10
	// maxPeakWeight leaves heavily thinned samples out of the peak of small blocks.
	maxPeakWeight = 8 << 20
	// minDeviations is how far a stack's resident bytes must fall short of its live bytes to count as unwritten.
	minDeviations = 3
)

// BlockResidency relates a process's live blocks to the allocator's pages that became resident since the attach.
type BlockResidency struct {
	// Absent has, by stack ID, the share of the live bytes that is not in those pages: it was never
	// written, or lies in older pages. A stack is listed only if that is beyond sampling error.
	Absent map[uint64]float64 `json:"absent,omitempty"`
	// Overhead is the bytes that chunk headers and size classes add to the other live blocks.
	Overhead float64 `json:"overhead,omitzero"`
	// Older is the part of the remaining pages that is not known to be free: it may be in blocks from before the attach.
	Older float64 `json:"older,omitzero"`
}

// blockSums compares the live blocks of one stack with the sampled pages that they overlap.
type blockSums struct {
	// overlap estimates the bytes that lie in sampled pages. variance is its variance if all of them do.
	live, overlap, variance, overhead float64
}

// measureBlockResidency returns nil if the process has no pages, or its allocations are not sampled.
// It also moves the pages inside live blocks to HeapMemory.
func (p *Process) measureBlockResidency() *BlockResidency {
	if len(p.pages) == 0 || p.info.Hook == NoHook || p.info.Partial {
		return nil
	}
	byStack := p.sumBlocksByStack()
	var heapBytes, premappedBytes, freedBytes, residentBytes float64
	for _, page := range p.pages {
		if page.site.stack.Memory == HeapMemory && !page.unhooked {
			heapBytes += page.weight().Bytes
			if page.premapped {
				premappedBytes += page.weight().Bytes
			}
		}
	}
	for _, s := range p.sites {
		if !s.isPages() {
			freedBytes += s.allocated.Bytes - s.live.Bytes
		}
	}
	result := &BlockResidency{}
	for id, sums := range byStack {
		share := 1.0
		if sums.variance > 0 && sums.live-sums.overlap > minDeviations*math.Sqrt(sums.variance) {
			share = sums.overlap / sums.live
			if result.Absent == nil {
				result.Absent = map[uint64]float64{}
			}
			result.Absent[id] = 1 - share
		}
		residentBytes += share * sums.live
		result.Overhead += share * sums.overhead
	}
	// A page that no live block explains is free if its mapping is newer than the hook, or if small
	// blocks that have since been freed needed it. No more can be free than was freed.
	remainder := max(heapBytes-residentBytes-result.Overhead, 0)
	free := min(max(remainder-premappedBytes, p.smallPeak-p.smallLive), remainder, max(freedBytes, 0))
	result.Overhead, result.Older = math.Round(result.Overhead), math.Round(remainder-free)
	return result
}

func (p *Process) sumBlocksByStack() map[uint64]blockSums {
	type keyedPage struct {
		block
		key uint64
	}
	var pages []keyedPage
	var meanWeight float64 // of a sampled page, as a multiple of its size
	for key, page := range p.pages {
		if page.address != 0 {
			pages = append(pages, keyedPage{page, key})
			meanWeight += (1/page.probability - meanWeight) / float64(len(pages))
		}
	}
	slices.SortFunc(pages, func(a, b keyedPage) int { return cmp.Compare(a.address, b.address) })
	byStack, roundUp := map[uint64]blockSums{}, getSizeRounding(p.info.Allocator)
	byPageSite, overlapped := map[*site]Estimate{}, map[uint64]bool{}
	for key, b := range p.blocks {
		sums, end := byStack[b.site.stack.ID], key.Address+b.size
		sums.live += b.weight().Bytes
		sums.overhead += float64(roundUp(b.size)-b.size) / b.probability
		first := sort.Search(len(pages), func(i int) bool { return pages[i].address+pages[i].size > key.Address })
		for _, page := range pages[first:] {
			if page.address >= end {
				break
			}
			overlap := min(end, page.address+page.size) - max(key.Address, page.address)
			overlapBytes := float64(overlap) / page.probability / b.probability
			sums.overlap += overlapBytes
			byPageSite[page.site] = byPageSite[page.site].Plus(Estimate{Bytes: overlapBytes, Variance: overlapBytes * overlapBytes})
			overlapped[page.key] = true
		}
		if len(pages) > 0 {
			sums.variance += float64(b.size) * float64(min(b.size, pages[0].size)) * meanWeight / (b.probability * b.probability)
		}
		byStack[b.site.stack.ID] = sums
	}
	// Few blocks are sampled, so the overlaps decide for all the pages of a stack, unless they show that most are not in blocks.
	for s, overlap := range byPageSite {
		if s.stack.Memory == AnonMemory && overlap.Bytes+minDeviations*math.Sqrt(overlap.Variance) >= s.live.Bytes/2 {
			s.writesBlocks = true
		}
	}
	if strings.Contains(p.info.Allocator, "musl") {
		p.markFaultsInMalloc()
	}
	for _, page := range pages {
		if overlapped[page.key] || page.site.writesBlocks {
			p.moveToHeap(page.key)
		}
	}
	return byStack
}

// markFaultsInMalloc is for a C library whose internal functions have no names. A fault in it is the
// allocator's if the return address into the caller is that of an allocation.
func (p *Process) markFaultsInMalloc() {
	mallocCallers := map[Frame]bool{}
	for _, s := range p.sites {
		if !s.isPages() {
			mallocCallers[s.stack.Frames[0]] = true
		}
	}
	for _, s := range p.sites {
		frames := s.stack.Frames
		caller := slices.IndexFunc(frames, func(f Frame) bool { return f.File != frames[0].File })
		if s.stack.Memory == AnonMemory && caller > 0 && mallocCallers[frames[caller]] {
			s.writesBlocks = true
		}
	}
}

// classifyAnonPage corrects the kind of a new page of AnonMemory. It looks for live blocks in
// such pages whenever their count has grown by a fixed ratio, which bounds the total work.
func (p *Process) classifyAnonPage(key uint64) {
	const minPageCount = 4
	if p.pages[key].site.writesBlocks {
		p.moveToHeap(key)
		return
	}
	p.anonPageCount++
	if p.anonPageCount >= minPageCount+p.checkedAnonPageCount*5/4 && len(p.blocks) > 0 {
		p.checkedAnonPageCount = p.anonPageCount
		p.sumBlocksByStack()
	}
}

// moveToHeap corrects the kind of a page that a live block overlaps. At the fault, an allocator's
// mapping may look like any other.
func (p *Process) moveToHeap(key uint64) {
	page := p.pages[key]
	old := page.site
	if memory := old.stack.Memory; memory == HeapMemory || memory.IsShared() || old.stack.Frames[0] == Profiler {
		return
	}
	now := p.heap.now()
	site := p.siteOf(p.heap.stacks.intern(old.stack.Frames, HeapMemory, p.heap.sites < p.heap.options.MaxSites), old.thread)
	if site == nil {
		return
	}
	old.letGo(&page)
	page.site = site
	site.touch(now)
	site.hold(&page)
	p.pages[key] = page
}

// getSizeRounding returns a function that gives the bytes that a block of some size takes in the allocator's pages.
func getSizeRounding(allocator string) func(size uint64) uint64 {
	const wordBytes, pageBytes = 8, 4096
	alignUp := func(size, alignment uint64) uint64 { return (size + alignment - 1) &^ (alignment - 1) }
	// The end of a size class beyond the block's last page is never touched.
	byClass := func(size, quantum uint64, classBits int) uint64 {
		step := max(quantum, uint64(1)<<max(bits.Len64(size-1)-1-classBits, 0))
		return alignUp(size, min(step, pageBytes))
	}
	return func(size uint64) uint64 {
		switch {
		case strings.Contains(allocator, "jemalloc") || strings.Contains(allocator, "mimalloc"):
			return byClass(max(size, 1), min(alignUp(max(size, 1), wordBytes), 2*wordBytes), 2)
		case strings.Contains(allocator, "tcmalloc"):
			return byClass(max(size, 1), min(alignUp(max(size, 1), wordBytes), 2*wordBytes), 3)
		case strings.Contains(allocator, "musl"):
			return byClass(size+4, 2*wordBytes, 2)
		}
		return max(alignUp(size+wordBytes, 2*wordBytes), 4*wordBytes)
	}
}

func (p *Process) countSmallBlock(b *block, bytes float64) {
	if b.size < maxSmallBlock && (!b.thinned || b.weight().Bytes <= maxPeakWeight) {
		p.smallLive = max(p.smallLive+bytes, 0)
		p.smallPeak = max(p.smallPeak, p.smallLive)
	}
}
