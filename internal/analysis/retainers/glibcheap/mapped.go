package glibcheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// hugePageFlag marks a mapped chunk's offset from 2.43 on.
const hugePageFlag = 1

// mappedChunk is the pages of a chunk that has a mapping of its own.
type mappedChunk struct {
	Range
	block Range
}

// mappedTotal is what malloc counts of such chunks.
type mappedTotal struct {
	count, bytes uint64
	// drifts is for 2.43, where each realloc of a mapped chunk adds 16 bytes too many.
	drifts bool
}

func (t mappedTotal) fits(count, bytes uint64) bool {
	return count == t.count && (bytes == t.bytes || bytes < t.bytes && t.drifts)
}

// findMappedChunks returns the blocks that have a mapping of their own.
func (w *walker) findMappedChunks() (blocks []Range, err error) {
	want := mappedTotal{drifts: len(w.arenas) > 0 && w.arenas[0].topAt == topAtWithoutFastbins}
	for _, a := range w.arenas {
		if a.isMain() {
			count, bytes, err := w.mappedTotals(a)
			if err != nil {
				return nil, err
			}
			want.count, want.bytes = want.count+count, want.bytes+bytes
		}
	}
	chunks := w.mappedCandidates()
	var bytes, end uint64
	var overlap bool
	for _, c := range chunks {
		bytes, overlap, end = bytes+c.Len(), overlap || c.Start < end, c.End
	}
	if overlap || !want.fits(uint64(len(chunks)), bytes) {
		if chunks, err = w.choose(chunks, want); err != nil {
			return nil, err
		}
	}
	for _, c := range chunks {
		blocks, w.Owned = append(blocks, c.block), append(w.Owned, c.Range)
	}
	w.Owned = memimage.Merge(w.Owned)
	return blocks, nil
}

// mappedCandidates returns all that reads like a mapped chunk. Nothing lists those, and the kernel
// merges neighbouring mappings, so any page may start one.
func (w *walker) mappedCandidates() (chunks []mappedChunk) {
	for _, area := range w.unclaimed() {
		for start, words := range w.im.Pieces(area) {
			for page := alignUp(start, memimage.PageSize); page < start+8*uint64(len(words)); page += memimage.PageSize {
				if block, ok := w.mappedBlock(page, area.End); ok {
					chunks = append(chunks, mappedChunk{Range{Start: page, End: alignUp(block.End, memimage.PageSize)}, block})
				}
			}
		}
	}
	return chunks
}

// mappedEnd returns the end of the block in the mapping that starts at base, if chunk is its header.
func (w *walker) mappedEnd(base, chunk uint64) (end uint64, ok bool) {
	head := w.im.Word(chunk + sizeAt)
	end = chunk + head&^flagBits
	ok = head&flagBits == isMapped && w.im.Word(chunk)&^hugePageFlag == chunk-base && end > chunk+headerSize
	// From 2.43 the chunk leaves room for a next header, and the block runs into that as any other does.
	if (end+headerSize)%memimage.PageSize == 0 {
		return end + sizeAt, ok
	}
	return end, ok && end%memimage.PageSize == 0
}

func (w *walker) mappedBlock(base, limit uint64) (block Range, ok bool) {
	end, ok := w.mappedEnd(base, base)
	if !ok {
		return Range{}, false
	}
	block = Range{Start: base + headerSize, End: end}
	// memalign writes a second header further on, with zeros before it. Only that one follows a realloc.
	for addr := range w.im.Words(Range{Start: block.Start, End: min(end, limit)}) {
		if end, ok := w.mappedEnd(base, addr); ok && addr%headerSize == 0 {
			block = Range{Start: addr + headerSize, End: end}
		}
		break
	}
	return block, block.End <= limit
}

// mappedTotals finds struct malloc_par beside a main arena, and reads these fields of it:
//
//	int n_mmaps, n_mmaps_max, max_n_mmaps, no_dyn_threshold;
//	size_t mmapped_mem, max_mmapped_mem;
//	size_t max_total_mem;  // before 2.24
//	char *sbrk_base;
func (w *walker) mappedTotals(a *arena) (count, bytes uint64, err error) {
	const defaultMaxCount = 65536
	isBase := func(addr uint64) bool {
		return slices.ContainsFunc(w.segments, func(s segment) bool { return s.arena.isMain() && s.Start-addr < headerSize })
	}
	m := w.im.MappingAt(a.Start)
	if m == nil {
		return 0, 0, heapwalk.ErrNotFound
	}
	intAt := w.im.Uint32
	// From 2.35 another int comes first, so padding follows the last.
	for addr := m.Start; addr < m.End; addr += 4 {
		count, maxCount, peakCount, isTuned := intAt(addr), intAt(addr+4), intAt(addr+8), intAt(addr+12)
		sizes := alignUp(addr+16, 8)
		bytes, peakBytes := w.im.Word(sizes), w.im.Word(sizes+8)
		if isTuned > 1 || isTuned == 0 && maxCount != defaultMaxCount || count > peakCount+1 ||
			(bytes|peakBytes)%headerSize != 0 || (peakCount == 0) != (peakBytes == 0) {
			continue
		}
		base := w.im.Word(sizes + 16)
		if a.systemMem == 0 && base == 0 && maxCount == defaultMaxCount || isBase(base) || base == 0 && isBase(w.im.Word(sizes+24)) {
			return count, bytes, nil
		}
	}
	return 0, 0, heapwalk.Invalid("malloc's parameters are not beside its main arena")
}
