package glibcheap

import (
	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// Offsets in struct malloc_state from its field top, after which all versions agree up to next_free.
const (
	binsAt      = 16
	binCount    = 127
	nextAt      = binsAt + 16*binCount + 16
	afterListAt = nextAt + 16

	fastbinCount  = 10
	nonContiguous = 2 << 32 // in the word that holds the lock and the flags
	maxArenas     = 1 << 16
)

// Offsets of top, which differ by what comes before it.
const (
	topAtWithoutFastbins = 8  // from 2.43
	topAtWithFastbinFlag = 96 // 2.27 to 2.42
	topAtOriginal        = 88
)

// arena is a struct malloc_state.
type arena struct {
	Range
	topAt uint64
	// main is the main arena of the same copy of glibc, which may be this one.
	main *arena
	// top is the chunk at the end of the newest segment, and systemMem the size of all segments.
	top, systemMem uint64
}

func (a *arena) isMain() bool { return a.main == a }

// findArenas looks in the data of every file, since a static program has glibc inside it, and
// dlmopen loads it twice.
func (w *walker) findArenas() error {
	for _, m := range w.im.Mappings {
		if m.Inode == 0 || !m.Write || m.Shared {
			continue
		}
		for addr, value := range w.im.Words(Range{Start: m.Start, End: m.End}) {
			// The last bin is never used, and an empty bin points 16 bytes before itself.
			if top := addr - binsAt - 16*(binCount-1); value == addr-16 && w.im.Word(addr+8) == value {
				w.addRing(top)
			}
			if topAt := addr - nextAt - value; topAt <= topAtWithFastbinFlag && w.isUnused(addr-nextAt, topAt) {
				w.Owned = append(w.Owned, Range{Start: value, End: addr})
			}
		}
	}
	if len(w.Owned) == 0 {
		return heapwalk.ErrNotFound
	}
	for _, main := range w.Owned {
		w.Anchors = append(w.Anchors, main.Start)
	}
	return nil
}

// isUnused recognises a main arena before the first malloc, when all it has is a link to itself.
func (w *walker) isUnused(top, topAt uint64) bool {
	for range w.im.Words(Range{Start: top - topAt, End: top + nextAt}) {
		return false
	}
	return topAt == topAtOriginal || topAt == topAtWithFastbinFlag
}

// addRing adds the arenas if top is that field of a main arena, whose list leads back to it.
func (w *walker) addRing(top uint64) {
	for _, topAt := range []uint64{topAtWithFastbinFlag, topAtOriginal, topAtWithoutFastbins} {
		main := w.readArena(top-topAt, topAt)
		ring := []*arena{main}
		next := w.im.Word(top + nextAt)
		for ; next != main.Start && len(ring) < maxArenas; next = w.im.Word(next + topAt + nextAt) {
			// Any other arena follows the header of its first heap, which points at it.
			if next == 0 || next%memimage.PageSize > maxHeapInfoSize || w.im.Word(next-next%memimage.PageSize) != next {
				break
			}
			ring = append(ring, w.readArena(next, topAt))
		}
		if next != main.Start || main.top == 0 || !w.hasBins(top) {
			continue
		}
		for _, a := range ring {
			a.main = main
			w.Locked = w.Locked || uint32(w.im.Word(a.Start)) != 0
		}
		w.arenas, w.Owned = append(w.arenas, ring...), append(w.Owned, main.Range)
		return
	}
}

func (w *walker) hasBins(top uint64) bool {
	for i := range uint64(2 * binCount) {
		if link := w.im.Word(top + binsAt + 8*i); link == 0 || link%8 != 0 {
			return false
		}
	}
	return true
}

func (w *walker) readArena(addr, topAt uint64) *arena {
	// attached_threads came in 2.23, and distributions added it to older versions.
	const manyThreads = 1 << 15
	systemMemAt := addr + topAt + afterListAt
	first := w.im.Word(systemMemAt)
	if topAt != topAtOriginal || first < manyThreads && (first == 0 || first%memimage.PageSize != 0) {
		systemMemAt += 8
	}
	return &arena{
		Range: Range{Start: addr, End: systemMemAt + 16}, topAt: topAt,
		top: w.im.Word(addr + topAt), systemMem: w.im.Word(systemMemAt),
	}
}
