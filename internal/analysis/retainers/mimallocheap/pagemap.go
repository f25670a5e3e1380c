package mimallocheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	leafBits = 13
	// The first level covers an address space of 39 to 57 bits.
	minLeaves = 1 << (39 - sliceShift - leafBits)
	maxLeaves = 1 << (58 - sliceShift - leafBits)
	// pageInfoSize is about that of a mi_page_t.
	pageInfoSize = 128
)

// pageMap is the map of version 3, with the layout of its pages.
type pageMap struct {
	heapwalk.PageMap
	read func(im *memimage.Image, addr uint64) page
}

// findPageMaps knows a map by its first leaf, which follows the first level.
func findPageMaps(im *memimage.Image, globals span) (maps []pageMap) {
	const headerSize = 80
	seen := map[uint64]bool{}
	for _, start := range im.Words(globals) {
		if start%memimage.PageSize != 0 || seen[start] {
			continue
		}
		seen[start] = true
		m := pageMap{heapwalk.PageMap{Root: start, PageShift: sliceShift, LeafBits: leafBits}, readPage}
		// In 3.6 a header comes first, whose memid points at itself.
		if im.Word(start+16) == start {
			m.Root, m.read = start+headerSize, readNewPage
		}
		size := im.Word(m.Root) - start
		if m.Leaves = (start + size - m.Root) / 8; size%memimage.PageSize != 0 || m.Leaves < minLeaves || m.Leaves > maxLeaves || !hasOnlyPages(im, m.Top()) {
			continue
		}
		for slice, entry := range m.Entries(im) {
			if m.read(im, entry).startsIn(slice) && im.MappingAt(slice) != nil {
				maps = append(maps, m)
				break
			}
		}
	}
	return maps
}

func hasOnlyPages(im *memimage.Image, pointers span) bool {
	for _, pointer := range im.Words(pointers) {
		if pointer%memimage.PageSize != 0 {
			return false
		}
	}
	return true
}

// readPage reads a mi_page_t of 3.0 to 3.4:
//
//	mi_threadid_t xthread_id;
//	mi_block_t *free;
//	uint16_t used, capacity, reserved;
//	mi_block_t *local_free, *xthread_free;
//	size_t block_size;
//	uint8_t *page_start;  // in 3.4, a uint32_t that counts words from the struct
func readPage(im *memimage.Image, addr uint64) page {
	counts := im.Word(addr + 16)
	p := page{
		free: im.Word(addr + 8), used: counts & 0xffff, capacity: counts >> 16 & 0xffff, reserved: counts >> 32 & 0xffff,
		localFree: im.Word(addr + 24), threadFree: im.Word(addr + 32), blockSize: im.Word(addr + 40), start: im.Word(addr + 48),
	}
	if p.start-addr >= 8<<32 {
		p.start = addr + 8*im.Uint32(addr+48)
	}
	return p
}

// readNewPage reads a mi_page_t of 3.6:
//
//	mi_page_t *self;
//	mi_threadid_t xthread_id;
//	mi_block_t *free, *local_free;
//	size_t block_size, xused, page_offset;
//	uint16_t capacity, reserved;
//	mi_block_t *xthread_free;
func readNewPage(im *memimage.Image, addr uint64) page {
	counts := im.Word(addr + 56)
	return page{
		free: im.Word(addr + 16), localFree: im.Word(addr + 24), blockSize: im.Word(addr + 32), used: im.Word(addr+40) & 0xffff,
		start: addr + im.Word(addr+48), capacity: counts & 0xffff, reserved: counts >> 16 & 0xffff, threadFree: im.Word(addr + 64),
	}
}

func (p page) startsIn(slice uint64) bool {
	return p.start>>sliceShift == slice>>sliceShift && slice != 0 && p.blockSize != 0 && p.reserved != 0
}

func walkPageMap(im *memimage.Image, pages pageMap, arenas []arena) (*heapwalk.Heap, error) {
	slabs := &heapwalk.Slabs{Metadata: pages.Ranges(im)}
	for _, a := range arenas {
		slabs.Pool, slabs.Metadata = append(slabs.Pool, a.span), append(slabs.Metadata, a.metadata(im)...)
	}
	var end uint64
	for slice, entry := range pages.Entries(im) {
		if slice < end || slice == 0 {
			continue
		}
		p := pages.read(im, entry)
		if !p.startsIn(slice) {
			// A page's other slices lead to it too.
			if isPart := p.startsIn(p.start) && pages.At(im, p.start) == entry; !isPart && slices.ContainsFunc(arenas, func(a arena) bool { return a.Contains(slice) && a.mayHavePage(im, slice) }) {
				return nil, heapwalk.Invalid("a page's blocks are not where the page map has them")
			}
			continue
		}
		// 3.0 leaves freed pages in the map.
		if p.used == 0 {
			continue
		}
		if err := p.addTo(slabs, im); err != nil {
			return nil, err
		}
		end = p.start + p.reserved*p.blockSize
		slabs.Metadata = append(slabs.Metadata, span{Start: entry, End: entry + pageInfoSize})
	}
	return slabs.Heap(im)
}
