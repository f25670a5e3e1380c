package mimallocheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// arena is memory that version 3 has reserved for pages. Its first slices have a mi_arena_t:
//
//	mi_memid_t memid;  // void *base; size_t size; and a word of flags
//	mi_subproc_t *subproc;
//	...
//	void *start;  // where that is not the struct itself
//	size_t slice_count, info_slices;
type arena struct {
	span
	record, infoSlices uint64
}

// findArenas knows an arena by its pointer back to the globals that list it.
func findArenas(im *memimage.Image, globals span) (arenas []arena) {
	const subprocAt, countsEnd, maxAlignment = 24, 80, 256 << 20
	for _, record := range im.Words(globals) {
		if record%sliceSize != 0 || !globals.Contains(im.Word(record+subprocAt)) || slices.ContainsFunc(arenas, func(a arena) bool { return a.record == record }) {
			continue
		}
		base, size := im.Word(record), im.Word(record+8)
		for addr, count := range im.Words(span{Start: record + subprocAt + 8, End: record + countsEnd}) {
			start := im.Word(addr - 8)
			if start < base || start > record {
				start = record
			}
			a := arena{span{Start: start, End: start + count<<sliceShift}, record, im.Word(addr + 8)}
			if count < 1<<32 && a.infoSlices < count && base <= start && base+size-a.End <= maxAlignment && im.MappingAt(a.End-1) != nil {
				arenas = append(arenas, a)
				break
			}
		}
	}
	return arenas
}

// metadata returns the arena's bitmaps, and the slices that keep each thread's records. Such a
// slice starts with a link, and then says which slice it is.
func (a arena) metadata(im *memimage.Image) []span {
	parts := []span{{Start: a.Start, End: a.Start + a.infoSlices<<sliceShift}}
	for start, words := range im.Pieces(a.span) {
		for slice := (start + sliceSize - 1) &^ (sliceSize - 1); slice < start+8*uint64(len(words)); slice += sliceSize {
			if im.Word(slice+8) == a.record && im.Uint32(slice+16) == a.indexOf(slice) {
				parts = append(parts, span{Start: slice, End: slice + sliceSize})
			}
		}
	}
	return parts
}

func (a arena) indexOf(slice uint64) uint64 { return (slice - a.Start) >> sliceShift }

// mayHavePage is false if the arena's bitmap says that no page starts at slice. Only 3.0 leaves
// freed pages in the map, so no other layout is needed: there it is the last of five in a row.
func (a arena) mayHavePage(im *memimage.Image, slice uint64) bool {
	const firstAt, pagesAt, bitsAt = 64, 96, 128
	if a.Contains(im.Word(a.record+firstAt-8)) || !a.Contains(im.Word(a.record+firstAt)) {
		return true
	}
	index := a.indexOf(slice)
	return im.Word(im.Word(a.record+pagesAt)+bitsAt+index/8)>>(index%64)&1 != 0
}
