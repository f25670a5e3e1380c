package retainers

import (
	"fmt"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
)

// minBeforeAttach is more than a program has when it starts.
const minBeforeAttach = 1 << 20

// HeapRSS splits the resident memory of an allocator.
type HeapRSS struct {
	Allocator string
	// Live is in blocks, Free is free but kept, and Overhead is the allocator's own records.
	Live, Free, Overhead uint64
}

func (h HeapRSS) total() uint64 { return h.Live + h.Free + h.Overhead }

// HeapRSS adds up the Heaps.
func (r *Result) HeapRSS() HeapRSS {
	sum := HeapRSS{Allocator: r.Allocator}
	for _, h := range r.Heaps {
		sum.Live, sum.Free, sum.Overhead = sum.Live+h.Live, sum.Free+h.Free, sum.Overhead+h.Overhead
	}
	return sum
}

func (r *Result) otherRSS() uint64 { return r.RSS - min(r.RSS, r.HeapRSS().total()) }

// rssLines gives the account of the RSS, and with several allocators the part of each.
func (r *Result) rssLines() []string {
	size := func(bytes uint64) string { return human.Bytes(float64(bytes)) }
	split := func(h HeapRSS) string {
		return fmt.Sprintf("%s live blocks + %s free, kept by the allocator + %s its overhead", size(h.Live), size(h.Free), size(h.Overhead))
	}
	total := "RSS:  " + size(r.RSS)
	if r.Core != "" {
		total = "Core: " + size(r.RSS) + " in pages that are not all zeros"
	}
	lines := []string{fmt.Sprintf("%s = %s + %s other", total, split(r.HeapRSS()), size(r.otherRSS()))}
	if len(r.Heaps) > 1 {
		for _, h := range r.Heaps {
			lines = append(lines, fmt.Sprintf("      %s: %s", h.Allocator, split(h)))
		}
	}
	if r.account != nil && !r.account.Several && r.account.Before.Now.Bytes >= minBeforeAttach {
		live, kept, other := r.beforeAttach()
		lines = append(lines, fmt.Sprintf("      %s: %s = about %s live blocks + %s kept by the allocator + %s other", aggregate.BeforeAttach.File.Path,
			human.Bytes(live+kept+other), human.Bytes(live), human.Bytes(kept), human.Bytes(other)))
	}
	return lines
}

// beforeAttach splits what the profile has no stack for. The allocators' part of it is what was
// walked, less the pages that they were seen to touch.
func (r *Result) beforeAttach() (live, kept, other float64) {
	a, now := r.account, r.HeapRSS()
	heap := min(max(float64(now.total())-a.Heap.Now.Bytes, 0), a.Before.Now.Bytes)
	live = min(max(float64(now.Live)-a.Live.Now.Bytes, 0), heap)
	return live, heap - live, a.Before.Now.Bytes - heap
}
