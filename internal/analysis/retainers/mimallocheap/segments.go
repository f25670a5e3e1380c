package mimallocheap

import (
	"maps"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	// A segment is aligned to its usual size, which has been from 8 to 64 MiB.
	minSegmentSize = 8 << 20
	maxHeaderSize  = 1024
	maxHeapSize    = 4096
	maxEntries     = 1024
)

// segment is the end of a mi_segment_t, whose start varies:
//
//	size_t used;
//	uintptr_t cookie;  // the segment's address, xor a secret among the globals
//	mi_segment_t *abandoned_os_next, *abandoned_os_prev;  // only in later versions
//	size_t segment_slices, segment_info_slices;
//	mi_segment_kind_t kind;
//	size_t slice_entries;
//	mi_threadid_t thread_id;
//	mi_page_t slices[];
type segment struct {
	span
	used, infoSlices, entries, thread uint64
	slices                            uint64
}

// readSegment returns 0 unless there is a segment at start, and else what locate gives for its secret.
func readSegment(im *memimage.Image, start uint64, locate func(secret uint64) uint64) (s segment, secretAt uint64) {
	for addr, count := range im.Words(span{Start: start, End: start + maxHeaderSize}) {
		s = segment{
			span: span{Start: start, End: start + count<<sliceShift}, slices: addr + 40,
			infoSlices: im.Word(addr + 8), entries: im.Word(addr + 24), thread: im.Word(addr + 32),
		}
		if isHuge := im.Uint32(addr + 16); count >= 1<<32 || isHuge > 1 || s.infoSlices == 0 || s.infoSlices >= s.entries ||
			s.entries > min(count, maxEntries) || im.Word(s.slices) != s.infoSlices || im.MappingAt(s.End-1) == nil {
			continue
		}
		for _, cookieAt := range []uint64{addr - 24, addr - 8} {
			s.used = im.Word(cookieAt - 8)
			if cookie := im.Word(cookieAt); cookie > 1<<32 && s.used <= s.entries && locate(cookie^start) != 0 {
				return s, locate(cookie ^ start)
			}
		}
	}
	return s, 0
}

// findSegments returns those of each copy of mimalloc, by the address of its secret. Nothing lists them all.
func findSegments(p *heapwalk.Process) map[uint64][]segment {
	copies, located := map[uint64][]segment{}, map[uint64]uint64{}
	locate := func(secret uint64) uint64 {
		if _, known := located[secret]; !known {
			located[secret] = findGlobal(p, secret)
		}
		return located[secret]
	}
	var end uint64
	for _, run := range p.Image.Runs {
		for start := (run.Start + minSegmentSize - 1) &^ (minSegmentSize - 1); start < run.Start+8*uint64(len(run.Words)); start += minSegmentSize {
			// An old header may be left in the unwritten part of a huge block.
			if s, secretAt := readSegment(p.Image, start, locate); secretAt != 0 && start >= end {
				copies[secretAt] = append(copies[secretAt], s)
				if s.used > 0 {
					end = s.End
				}
			}
		}
	}
	return copies
}

// findGlobal returns the address of a global with that value, or 0.
func findGlobal(p *heapwalk.Process, value uint64) uint64 {
	for _, globals := range p.Globals {
		for addr, word := range p.Image.Words(globals) {
			if word == value {
				return addr
			}
		}
	}
	return 0
}

// sliceLayout is a version of mi_page_t.
type sliceLayout struct {
	size uint64
	// offset says where a page's first block is. It is nil for later versions, whose pages say so themselves.
	offset func(blockSize uint64) uint64
}

func fixedOffset(offset uint64) func(uint64) uint64 {
	return func(blockSize uint64) uint64 {
		if blockSize <= 1024 {
			return offset
		}
		return 0
	}
}

func scaledOffset(blockSize uint64) uint64 {
	switch {
	case blockSize <= 64:
		return 3 * blockSize
	case blockSize <= 512:
		return blockSize
	}
	return 0
}

var sliceLayouts = []sliceLayout{
	{size: 96},
	{size: 80, offset: scaledOffset},     // 2.1.2
	{size: 96, offset: scaledOffset},     // the same in a free-threaded CPython
	{size: 80, offset: fixedOffset(384)}, // 2.0.9
	{size: 80, offset: fixedOffset(128)}, // 2.0.6
}

// read returns the page that takes up memory, with no block size if that is free, and its heap.
func (l sliceLayout) read(im *memimage.Image, slice uint64, memory span) (p page, heap uint64) {
	counts := im.Word(slice + 8)
	p = page{capacity: counts >> 16 & 0xffff, reserved: counts >> 32 & 0xffff, free: im.Word(slice + 16)}
	if l.offset == nil {
		p.localFree, p.used, p.blockSize = im.Word(slice+24), im.Word(slice+32)&0xffff, im.Word(slice+40)
		p.start, p.threadFree = im.Word(slice+48), im.Word(slice+56)
		return p, im.Word(slice + 64)
	}
	const huge = 2 << 30
	p.used, p.blockSize, p.localFree, p.threadFree = im.Uint32(slice+24), im.Uint32(slice+28), im.Word(slice+32), im.Word(slice+40)
	if p.blockSize >= huge {
		p.blockSize = memory.Len()
	}
	p.start = memory.Start + l.offset(p.blockSize)
	return p, im.Word(slice + 48)
}

// walkSegments takes the first layout that validates. Else the error is of the one that came furthest.
func walkSegments(im *memimage.Image, segments []segment) (*heapwalk.Heap, error) {
	var failure error
	furthest := -1
	for _, layout := range sliceLayouts {
		w := &segmentWalker{im: im, layout: layout, heaps: map[uint64]uint64{}}
		err := w.walk(segments)
		if err == nil {
			return w.Heap(im)
		}
		if w.pages > furthest {
			failure, furthest = err, w.pages
		}
	}
	return nil, failure
}

type segmentWalker struct {
	heapwalk.Slabs
	im     *memimage.Image
	layout sliceLayout
	pages  int
	// heaps has the thread of each mi_heap_t.
	heaps map[uint64]uint64
}

func (w *segmentWalker) walk(segments []segment) error {
	for _, s := range segments {
		w.Pool = append(w.Pool, s.span)
		if s.used == 0 {
			continue
		}
		w.Metadata = append(w.Metadata, span{Start: s.Start, End: s.Start + s.infoSlices<<sliceShift})
		if err := w.addPages(s); err != nil {
			return err
		}
	}
	for _, heap := range slices.Sorted(maps.Keys(w.heaps)) {
		if err := w.freeDelayed(heap, w.heaps[heap]); err != nil {
			return err
		}
	}
	return nil
}

func (w *segmentWalker) addPages(s segment) error {
	var used uint64
	for index := s.infoSlices; index < s.entries; {
		slice := s.slices + index*w.layout.size
		count := w.im.Word(slice)
		memory := span{Start: s.Start + index<<sliceShift, End: s.Start + (index+count)<<sliceShift}
		if count == 0 || count>>32 != 0 || memory.End > s.End {
			return heapwalk.Invalid("a segment has no page where one should start")
		}
		index += count
		p, heap := w.layout.read(w.im, slice, memory)
		if p.blockSize == 0 {
			continue
		}
		if !memory.Contains(p.start) || p.reserved != (memory.End-p.start)/p.blockSize {
			return heapwalk.Invalid("a page's size does not match its block count and block size")
		}
		if err := p.addTo(&w.Slabs, w.im); err != nil {
			return err
		}
		used, w.pages = used+1, w.pages+1
		if heap != 0 && s.thread != 0 {
			w.heaps[heap] = s.thread
		}
	}
	if used != s.used {
		return heapwalk.Invalid("a segment's count of used pages differs from the pages found")
	}
	return nil
}

// freeDelayed frees the blocks of full pages that other threads have handed back. Their list has
// moved about in mi_heap_t, but is always the word before the thread's ID.
func (w *segmentWalker) freeDelayed(heap, thread uint64) error {
	for addr, value := range w.im.Words(span{Start: heap, End: heap + maxHeapSize}) {
		if value == thread {
			_, err := w.FreeList(w.im, nil, w.im.Word(addr-8))
			return err
		}
	}
	return heapwalk.Invalid("a heap does not belong to the thread of its pages")
}
