package heapwalk

import (
	"iter"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// addressBits is how much of an address the allocators' maps cover.
const addressBits = 48

// PageMap is a radix tree of two levels, with a word for each of the allocator's pages.
type PageMap struct {
	Root                uint64
	PageShift, LeafBits uint64
	// Leaves is the length of the first level.
	Leaves uint64
}

// NewPageMap returns the shape that jemalloc and tcmalloc both use, where the leaves take half the
// bits of a page's number, rounded up.
func NewPageMap(pageShift uint64) PageMap {
	bits := addressBits - pageShift
	return PageMap{PageShift: pageShift, LeafBits: bits - bits/2, Leaves: 1 << (bits / 2)}
}

// Top is the tree's first level.
func (m PageMap) Top() Range { return Range{Start: m.Root, End: m.Root + 8*m.Leaves} }

func (m PageMap) leaf(addr uint64) Range { return Range{Start: addr, End: addr + 8<<m.LeafBits} }

// Ranges returns the memory of both levels.
func (m PageMap) Ranges(im *memimage.Image) []Range {
	ranges := []Range{m.Top()}
	for _, leaf := range im.Words(m.Top()) {
		ranges = append(ranges, m.leaf(leaf))
	}
	return ranges
}

// At returns the entry of the page that contains addr.
func (m PageMap) At(im *memimage.Image, addr uint64) uint64 {
	page := addr >> m.PageShift
	if leaf := im.Word(m.Root + 8*(page>>m.LeafBits)); leaf != 0 && page>>m.LeafBits < m.Leaves {
		return im.Word(leaf + 8*(page&(1<<m.LeafBits-1)))
	}
	return 0
}

// Entries yields the address of each page that has an entry, in order, and that entry.
func (m PageMap) Entries(im *memimage.Image) iter.Seq2[uint64, uint64] {
	return func(yield func(uint64, uint64) bool) {
		seen := map[uint64]bool{}
		for slot, leaf := range im.Words(m.Top()) {
			if seen[leaf] {
				continue
			}
			seen[leaf] = true
			for addr, entry := range im.Words(m.leaf(leaf)) {
				if page := (slot-m.Root)/8<<m.LeafBits + (addr-leaf)/8; !yield(page<<m.PageShift, entry) {
					return
				}
			}
		}
	}
}

// leadingEntries is how far into a leaf the search goes for an entry that is in use.
const leadingEntries = 64

// besideEmptyStretches returns the word after each long row of zeros, and the last words before it.
// A first level is nearly empty, so its lowest leaf is among those, and few of a program's pointers are.
func besideEmptyStretches(im *memimage.Image, globals Range) (slots []uint64) {
	const stretch, before = 8 << 10, 64
	previous := globals.Start
	addLast := func() {
		for slot := previous; slot > previous-8*before && im.Word(slot) != 0; slot -= 8 {
			slots = append(slots, slot)
		}
	}
	for slot := range im.Words(globals) {
		if slot-previous >= stretch {
			addLast()
			slots = append(slots, slot)
		}
		previous = slot
	}
	if globals.End-previous >= stretch {
		addLast()
	}
	return slots
}

// FindPageMaps finds the trees of those shapes whose first level is within those globals. describes
// returns the pages that an entry stands for, or nothing. A tree is known by an entry that stands
// for its own place, and is also that of the last of those pages.
func FindPageMaps(p *Process, within []Range, shapes []PageMap, describes func(entry, pageShift uint64) Range) (maps []PageMap) {
	im, anonymous := p.Image, p.Anonymous(p.Globals)
	try := func(m PageMap, slot, leaf uint64, globals Range) bool {
		var tried int
		for addr, entry := range im.Words(m.leaf(leaf)) {
			pages := describes(entry, m.PageShift)
			page := pages.Start >> m.PageShift
			m.Root = slot - 8*(page>>m.LeafBits)
			if pages.Start < pages.End && page&(1<<m.LeafBits-1) == (addr-leaf)/8 && globals.Contains(m.Root) && m.Top().End <= globals.End &&
				im.MappingAt(pages.Start) != nil && describes(m.At(im, pages.End-1), m.PageShift) == pages {
				maps = append(maps, m)
				return true
			}
			if tried++; tried == leadingEntries {
				break
			}
		}
		return false
	}
	for _, globals := range within {
		for _, slot := range besideEmptyStretches(im, globals) {
			leaf := im.Word(slot)
			known := slices.ContainsFunc(maps, func(m PageMap) bool { return m.Top().Contains(slot) })
			if known || leaf%8 != 0 || !memimage.Covers(anonymous, leaf) {
				continue
			}
			for _, shape := range shapes {
				if try(shape, slot, leaf, globals) {
					break
				}
			}
		}
	}
	return maps
}
