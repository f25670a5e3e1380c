package glibcheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
)

// tcacheLayout is a version of struct tcache_perthread_struct: a count for each bin, then the
// head of each bin's list.
type tcacheLayout struct {
	bins, countBits uint64
	// countsRoom is set if a count tells how many chunks more the bin would take.
	countsRoom bool
}

// smallBins hold one size each, and further bins a range of sizes.
const smallBins = 64

// tcacheLayoutOf goes by the usable size of the block that holds the struct. That is 16 bytes more
// where the rest of a free chunk was too small to split off.
func tcacheLayoutOf(block Range) (layout tcacheLayout, ok bool) {
	switch block.Len() {
	case 584, 600: // 2.26 to 2.29
		return tcacheLayout{bins: smallBins, countBits: 8}, true
	case 648, 664: // 2.30 to 2.41
		return tcacheLayout{bins: smallBins, countBits: 16}, true
	case 760, 776: // from 2.42
		return tcacheLayout{bins: 76, countBits: 16, countsRoom: true}, true
	}
	return tcacheLayout{}, false
}

// linking is how the links in caches are stored: from 2.32, mixed with their own address.
type linking int

const (
	linkingUnknown linking = iota
	linkingPlain
	linkingMixed
)

// dropCached takes out the chunks in fastbins and tcaches, whose headers say that they are in use,
// and the tcaches themselves.
func (w *walker) dropCached(tls []Range) error {
	w.notBlocks = make([]bool, len(w.Blocks))
	for _, a := range w.arenas {
		for bin := range uint64(fastbinCount) {
			if head := a.Start + a.topAt - 8*(fastbinCount-bin); a.topAt != topAtWithoutFastbins {
				if err := w.dropList(w.im.Word(head), headerSize, bin); err != nil {
					return err
				}
			}
		}
	}
	ofThread := w.tcachesOfThreads(tls)
	for i, block := range w.Blocks {
		layout, ok := tcacheLayoutOf(block)
		if !ok || w.notBlocks[i] || !ofThread[block.Start] && !w.looksLikeTcache(block.Start, layout) {
			continue
		}
		w.notBlocks[i] = true
		for bin := range layout.bins {
			if err := w.dropList(w.head(block.Start, layout, bin), 0, bin); err != nil {
				return err
			}
		}
	}
	live := w.Blocks[:0]
	for i, block := range w.Blocks {
		if !w.notBlocks[i] {
			live = append(live, block)
		}
	}
	w.Blocks = live
	return nil
}

// blockOfBin is blockAt for a block whose size belongs in that bin of a cache.
func (w *walker) blockOfBin(addr, bin uint64) (index int, ok bool) {
	index, ok = blockAt(w.Blocks, addr)
	return index, ok && min((w.Blocks[index].Len()+sizeAt-minChunkSize)/headerSize, smallBins) == min(bin, smallBins)
}

// dropList follows a list whose links point offset bytes before each block.
func (w *walker) dropList(link, offset, bin uint64) error {
	for link != 0 {
		addr := link + offset
		index, ok := w.blockOfBin(addr, bin)
		if !ok || w.notBlocks[index] {
			return heapwalk.Invalid("a free list has an entry that is not a chunk of its size, or was freed twice")
		}
		w.notBlocks[index] = true
		w.FreeResident += w.im.Resident(Range{Start: addr - sizeAt, End: w.Blocks[index].End})

		link = w.im.Word(addr)
		if w.linking == linkingUnknown {
			w.linking = linkingMixed
			if _, ok := w.blockOfBin(link+offset, bin); ok || link == 0 {
				w.linking = linkingPlain
			}
		}
		if w.linking == linkingMixed {
			link ^= addr >> 12
		}
	}
	return nil
}

// tcachesOfThreads returns the values that lie beside a thread's pointer to its arena. One is its
// tcache, which when empty cannot be told from a block of zeros in any other way.
func (w *walker) tcachesOfThreads(tls []Range) map[uint64]bool {
	beside := map[uint64]bool{}
	for _, area := range tls {
		for addr, value := range w.im.Words(area) {
			if slices.ContainsFunc(w.arenas, func(a *arena) bool { return a.Start == value }) {
				for _, neighbour := range w.im.Words(Range{Start: addr - 16, End: addr + 24}) {
					beside[neighbour] = true
				}
			}
		}
	}
	return beside
}

func (w *walker) head(tcache uint64, layout tcacheLayout, bin uint64) uint64 {
	return w.im.Word(tcache + layout.bins*layout.countBits/8 + 8*bin)
}

// looksLikeTcache goes by contents, since a tcache outlives its thread in the child of a fork and
// after the main thread's exit. Every head must be a chunk of its bin's size, and fit its count.
func (w *walker) looksLikeTcache(addr uint64, layout tcacheLayout) bool {
	var heads, emptyCount uint64
	for bin := range layout.bins {
		bit := bin * layout.countBits
		count := w.im.Word(addr+bit/8) >> (bit % 64) & (1<<layout.countBits - 1)
		if head := w.head(addr, layout, bin); head != 0 {
			if _, ok := w.blockOfBin(head, bin); !ok || count == 0 && !layout.countsRoom {
				return false
			}
			heads++
			continue
		}
		if emptyCount == 0 && layout.countsRoom {
			emptyCount = count
		}
		if count != emptyCount || count == 0 && layout.countsRoom {
			return false
		}
	}
	return heads > 0 || layout.countsRoom
}
