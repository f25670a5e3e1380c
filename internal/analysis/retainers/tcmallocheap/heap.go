// Package tcmallocheap walks the heap of gperftools' tcmalloc.
//
// Its page map leads from each page to a span, which is free, one large block, or a row of small
// ones with a list of those that are free. More free blocks wait in the transfer cache of each size
// class, and in each thread's cache.
package tcmallocheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// Range is a range of the target's addresses.
type Range = heapwalk.Range

// Offsets in struct Span, which starts with the number of its first page.
const (
	lengthAt  = 8
	nextAt    = 16
	backAt    = 24
	objectsAt = 32
	bitsAt    = 40
	spanSize  = 48
)

const (
	maxClasses   = 128
	maxSmallSize = 256 << 10
)

// Pages are of 8 KiB unless tcmalloc was built otherwise, as it is for kernels with large ones.
var mapShapes = []heapwalk.PageMap{
	heapwalk.NewPageMap(13), heapwalk.NewPageMap(15), heapwalk.NewPageMap(16), heapwalk.NewPageMap(18),
	heapwalk.NewPageMap(12), heapwalk.NewPageMap(14), heapwalk.NewPageMap(17),
}

type walker struct {
	*heapwalk.Process
	heapwalk.Slabs
	// central has the size class of each central list, by the address of its list of full spans.
	central map[uint64]uint64
}

// Walk is a heapwalk.Walker.
func Walk(p *heapwalk.Process) (*heapwalk.Heap, error) {
	w := &walker{Process: p, central: map[uint64]uint64{}}
	var tables [][]uint64
	for _, globals := range p.Globals {
		sizes := w.findClassSizes(globals)
		if sizes == nil {
			continue
		}
		for _, pages := range heapwalk.FindPageMaps(p, []Range{globals}, mapShapes, w.pagesOf) {
			if err := w.addSpans(pages, sizes, globals); err != nil {
				return nil, err
			}
			if !slices.ContainsFunc(tables, func(other []uint64) bool { return slices.Equal(other, sizes) }) {
				tables = append(tables, sizes)
			}
		}
	}
	if len(tables) == 0 {
		return nil, heapwalk.ErrNotFound
	}
	if err := w.freeTransferCaches(); err != nil {
		return nil, err
	}
	for _, sizes := range tables {
		if err := w.freeThreadCaches(sizes); err != nil {
			return nil, err
		}
	}
	return w.Heap(p.Image)
}

// findClassSizes finds class_to_size_, an array of int32 that rises from 0 and 8 to 256 KiB.
func (w *walker) findClassSizes(globals Range) []uint64 {
	for word, value := range w.Image.Words(globals) {
		for _, first := range []uint64{word, word + 4} {
			if uint32(value>>(8*(first-word))) != 8 || w.Image.Uint32(first-4) != 0 {
				continue
			}
			sizes := []uint64{0}
			for addr := first; len(sizes) < maxClasses; addr += 4 {
				size := w.Image.Uint32(addr)
				if previous := sizes[len(sizes)-1]; size <= previous || size > 2*previous+8 || size%8 != 0 {
					break
				}
				sizes = append(sizes, size)
				if size == maxSmallSize {
					return sizes
				}
			}
		}
	}
	return nil
}

func (w *walker) pagesOf(span, pageShift uint64) Range {
	first, length := w.Image.Word(span), w.Image.Word(span+lengthAt)
	if span%8 != 0 || first == 0 || (first|length)>>(48-pageShift) != 0 {
		return Range{}
	}
	return Range{Start: first << pageShift, End: (first + length) << pageShift}
}

func (w *walker) addSpans(pages heapwalk.PageMap, sizes []uint64, globals Range) error {
	w.Metadata, w.Anchors = append(w.Metadata, pages.Ranges(w.Image)...), append(w.Anchors, pages.Root)
	var count, end uint64
	for page, span := range pages.Entries(w.Image) {
		// The entries between a span's first and last page may be out of date.
		memory := w.pagesOf(span, pages.PageShift)
		if memory.Start != page {
			continue
		}
		if page < end || memory.Len() == 0 || pages.At(w.Image, memory.End-1) != span {
			return heapwalk.Invalid("a span disagrees with the page map")
		}
		count, end = count+1, memory.End
		w.Pool, w.Metadata = append(w.Pool, memory), append(w.Metadata, Range{Start: span, End: span + spanSize})
		if err := w.addSpan(span, memory, sizes, globals); err != nil {
			return err
		}
	}
	return w.checkSpanCount(count, globals)
}

func (w *walker) addSpan(span uint64, memory Range, sizes []uint64, globals Range) error {
	bits := w.Image.Word(span + bitsAt)
	used, class, isFree := bits&0xffff, bits>>16&0xff, bits>>24&3 != 0
	switch {
	case isFree:
		return nil
	case class == 0:
		_, err := w.Add(w.Image, memory.Start, memory.Len(), 1)
		return err
	case class >= uint64(len(sizes)):
		return heapwalk.Invalid("a span has an invalid size class")
	}
	slab, err := w.Add(w.Image, memory.Start, sizes[class], memory.Len()/sizes[class])
	if err != nil {
		return err
	}
	free, err := w.FreeList(w.Image, &slab, w.Image.Word(span+objectsAt))
	if err != nil {
		return err
	}
	if used+free != slab.Count {
		return heapwalk.Invalid("a span's used and free blocks do not add up to its capacity")
	}
	// The last span of a list leads to its head, which is in the central list of the class.
	if head := w.Image.Word(span + nextAt); globals.Contains(head) {
		if free > 0 {
			head -= spanSize
		}
		w.central[head] = class
	}
	return nil
}

// checkSpanCount finds the allocator of Span records by their number, and claims those that are
// free, which still point at blocks. It is:
//
//	char *free_area; size_t free_avail; void *free_list; int inuse;
func (w *walker) checkSpanCount(count uint64, globals Range) error {
	// Two records are taken at the start, and never used.
	const batch, unused = 128 << 10, 2
	for addr, area := range w.Image.Words(globals) {
		left := w.Image.Word(addr + 8)
		if w.Image.Uint32(addr+24) != count+unused || left >= batch || (batch-left)%spanSize != 0 || w.Image.MappingAt(area-1) == nil {
			continue
		}
		seen := map[uint64]bool{}
		for span := w.Image.Word(addr + 16); span != 0; span = w.Image.Word(span) {
			if seen[span] || w.Image.MappingAt(span) == nil || memimage.Covers(w.Globals, span) {
				return heapwalk.Invalid("the list of unused spans has an invalid entry")
			}
			seen[span] = true
			w.Metadata = append(w.Metadata, Range{Start: span, End: span + spanSize})
		}
		return nil
	}
	return heapwalk.Invalid("the page map has another number of spans than tcmalloc counts")
}
