package glibcheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// A chunk starts with the size of the chunk before, if that is free, and its own size and flags.
// While it is free, two links follow.
const (
	sizeAt       = 8
	headerSize   = 16
	forwardAt    = 16
	backAt       = 24
	minChunkSize = 32

	previousInUse = 1
	isMapped      = 2
	nonMainArena  = 4
	flagBits      = 7
)

// A non-main arena keeps its chunks in heaps, each aligned to the largest size that it may take.
const (
	maxHeapInfoSize = 48
	heapPreviousAt  = 8
	heapSizeAt      = 16
	// Huge pages change that size from 64 MiB to four of them.
	minHeapAlignment = 1 << 20
	maxHeapAlignment = 4 << 30
)

// segment is an unbroken row of chunks.
type segment struct {
	Range
	arena *arena
	// last is where the ordinary chunks end: at the top chunk, or at the fence that closes the row.
	last   uint64
	chunks int
}

func alignUp(n, to uint64) uint64 { return (n + to - 1) &^ (to - 1) }

func (w *walker) sizeOf(chunk uint64) uint64 { return w.im.Word(chunk+sizeAt) &^ flagBits }

func (w *walker) findSegments() error {
	for _, a := range w.arenas {
		if !a.isMain() {
			if err := w.findHeaps(a); err != nil {
				return err
			}
		}
	}
	for _, a := range w.arenas {
		if a.isMain() && a.systemMem != 0 {
			if err := w.findMainSegments(a); err != nil {
				return err
			}
		}
	}
	return nil
}

// follow walks the chunks from start to the top chunk or a fence, which must come before limit.
// Even with an error, the segment tells how many chunks were passed.
func (w *walker) follow(a *arena, start, limit uint64) (segment, error) {
	s := segment{Range: Range{Start: start}, arena: a}
	for chunk := start; ; s.chunks++ {
		size := w.sizeOf(chunk)
		s.last = chunk
		switch {
		case chunk == a.top && size >= minChunkSize && chunk+size > chunk:
			s.End = chunk + size
			return s, nil
		case !a.isMain() && limit-chunk <= minChunkSize+headerSize && w.im.Word(chunk+sizeAt)&nonMainArena == 0 &&
			chunk+size == limit-headerSize && w.sizeOf(chunk+size) == 0:
			s.End = limit
			return s, nil
		case a.isMain() && size == headerSize && w.sizeOf(chunk+size) == headerSize:
			// A third post is what remained of the top chunk.
			if s.End = chunk + 2*headerSize; s.End%memimage.PageSize != 0 && w.sizeOf(s.End) == headerSize {
				s.End += headerSize
			}
			return s, nil
		case size < minChunkSize || size%headerSize != 0 || chunk >= limit || size >= limit-chunk:
			return s, heapwalk.Invalid("a chunk has an invalid size")
		}
		chunk += size
	}
}

func (w *walker) findHeaps(a *arena) error {
	infoSize := a.Start % memimage.PageSize
	heap := uint64(0)
	for alignment := uint64(minHeapAlignment); alignment <= maxHeapAlignment && heap == 0; alignment *= 2 {
		if at := a.top &^ (alignment - 1); w.im.Word(at) == a.Start && at+w.im.Word(at+heapSizeAt) == a.top+w.sizeOf(a.top) {
			heap = at
		}
	}
	var total uint64
	for seen := map[uint64]bool{}; heap != 0; heap = w.im.Word(heap + heapPreviousAt) {
		size, start := w.im.Word(heap+heapSizeAt), heap+infoSize
		if seen[heap] || heap%minHeapAlignment != 0 || w.im.Word(heap) != a.Start || size > maxHeapAlignment {
			return heapwalk.Invalid("an arena has an invalid heap header")
		}
		seen[heap] = true
		if start == a.Start {
			start = alignUp(a.End, headerSize)
		}
		s, err := w.follow(a, start, heap+size)
		if err != nil {
			return err
		}
		total += size
		// A heap that shrank keeps its pages accessible, and with huge pages their contents.
		owned := Range{Start: heap, End: heap + max(size, min(w.im.Word(heap+heapSizeAt+8), maxHeapAlignment))}
		w.segments, w.Owned = append(w.segments, s), append(w.Owned, owned)
	}
	if total != a.systemMem {
		return heapwalk.Invalid("an arena's system_mem differs from the size of its heaps")
	}
	return nil
}

// findMainSegments searches, because the main arena keeps no list of its segments. It has more
// than one if the program calls sbrk itself, or if brk failed and it went on with mmap.
func (w *walker) findMainSegments(a *arena) error {
	end := a.top + w.sizeOf(a.top)
	if w.im.Word(a.Start)&nonContiguous != 0 {
		return w.searchSegments(a, w.unclaimed(), a.systemMem)
	}
	if a.systemMem > end || w.im.MappingAt(a.top) == nil {
		return heapwalk.Invalid("the top chunk has an invalid size")
	}
	first, err := w.follow(a, alignUp(end-a.systemMem, headerSize), end)
	if err != nil {
		return err
	}
	w.addSegment(first)
	if first.last == a.top {
		return nil
	}
	return w.searchSegments(a, []Range{{Start: first.End, End: end}}, 0)
}

func (w *walker) addSegment(s segment) {
	w.segments, w.Owned = append(w.segments, s), append(w.Owned, s.Range)
}

// unclaimed returns the anonymous memory that is not yet known to be an allocator's.
func (w *walker) unclaimed() []Range {
	return w.process.Anonymous(memimage.Merge(slices.Concat(w.Owned, w.process.Claimed)))
}

// searchSegments tries each place where a segment could start: anywhere in the break area, and
// elsewhere at a page. It must find the top chunk, and at least the wanted bytes.
func (w *walker) searchSegments(a *arena, areas []Range, wanted uint64) error {
	var found, breakEnd uint64
	first := len(w.segments)
	// False starts may lead into the same long row again and again.
	var budget int
	for _, run := range w.im.Runs {
		budget += len(run.Words)
	}
	for _, area := range areas {
		next := area.Start
		for addr, value := range w.im.Words(area) {
			start := addr - sizeAt
			if start < next || start%headerSize != 0 || value&(headerSize-1) != previousInUse || value > area.End-start+1 {
				continue
			}
			m := w.im.MappingAt(start)
			inBreak := m != nil && m.Path == "[heap]"
			if !inBreak && start%memimage.PageSize != 0 || w.im.Word(start) != 0 {
				continue
			}
			s, err := w.follow(a, start, area.End)
			if budget -= s.chunks; budget < 0 {
				return heapwalk.Invalid("the main arena's segments cannot be told from other data")
			}
			if err != nil || w.isOfAnotherArena(s) {
				continue
			}
			w.addSegment(s)
			found, next = found+s.Len()+headerSize, s.End
			// The arena counts what the program took with sbrk between its segments too.
			if inBreak && breakEnd != 0 {
				found += s.Start - breakEnd
			}
			if inBreak {
				breakEnd = s.End
			}
		}
	}
	if !slices.ContainsFunc(w.segments[first:], func(s segment) bool { return s.last == a.top }) {
		return heapwalk.Invalid("no sequence of chunks leads to the top chunk")
	}
	if found < wanted && !w.hasSeveralMainArenas() {
		return heapwalk.Invalid("the main arena's system_mem differs from the size of its segments")
	}
	return nil
}

// isOfAnotherArena catches a row that ends at the top chunk of another copy of glibc. Rows that
// end at a fence do not tell whose they are, and go to the first arena that looks.
func (w *walker) isOfAnotherArena(s segment) bool {
	return slices.ContainsFunc(w.arenas, func(a *arena) bool { return a != s.arena && s.Contains(a.top) })
}

func (w *walker) hasSeveralMainArenas() bool {
	return w.arenas[0].main != w.arenas[len(w.arenas)-1].main
}

// listSegment adds the chunks that are in use, and checks that the others are linked into a bin.
func (w *walker) listSegment(s segment) error {
	flags := uint64(nonMainArena)
	if s.arena.isMain() {
		flags = 0
	}
	for chunk, head := s.Start, w.im.Word(s.Start+sizeAt); chunk < s.last; {
		next := chunk + head&^flagBits
		nextHead := w.im.Word(next + sizeAt)
		switch {
		case nextHead&previousInUse == 0:
			if w.im.Word(next) != next-chunk || !isFreeLink(w.im, chunk) {
				return heapwalk.Invalid("a free chunk is not linked into a bin")
			}
			w.FreeResident += w.im.Resident(Range{Start: chunk + sizeAt, End: next + sizeAt})
			w.binned = append(w.binned, chunk)
		case head&(isMapped|nonMainArena) != flags:
			return heapwalk.Invalid("a chunk has the flags of another arena")
		default:
			w.Blocks = append(w.Blocks, Range{Start: chunk + headerSize, End: next + sizeAt})
		}
		chunk, head = next, nextHead
	}
	w.FreeResident += w.im.Resident(Range{Start: s.last + sizeAt, End: s.End})
	return nil
}
