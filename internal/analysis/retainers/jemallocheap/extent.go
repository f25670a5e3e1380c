package jemallocheap

import (
	"math/bits"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// Offsets in extent_t, which is edata_t from 5.3. It starts with a word of bit fields.
const (
	addressAt = 8
	sizeAt    = 16
	bitmapAt  = 64

	slabBit = 1 << 12
)

const (
	minSize = 8
	// maxClass is larger than the address space. A free extent has a class beyond it.
	maxClass = 192
	// Blocks of this many pages or more have an extent each.
	largePages = 4
)

type extent struct {
	span
	// record is the address of the extent_t, and address that of its first block.
	record, address uint64
	bits            uint64
	// class is the tree's own copy, which is out of date in a free extent.
	class uint64
}

// recordOf takes the size class off the top of an entry in the tree, and flags off its bottom.
func recordOf(entry uint64) uint64 { return entry & (1<<48 - 1) &^ 63 }

func readExtent(im *memimage.Image, entry, pageShift uint64) extent {
	e := extent{record: recordOf(entry), class: entry >> 48}
	e.bits, e.address = im.Word(e.record), im.Word(e.record+addressAt)
	e.Start = e.address >> pageShift << pageShift
	e.End = e.Start + im.Word(e.record+sizeAt)>>pageShift<<pageShift
	return e
}

func (e extent) isSlab() bool { return e.bits&slabBit != 0 }

// layout is what differs between versions and builds.
type layout struct {
	// These are places among an extent's bits. The number of free slots follows the size class.
	stateShift, classShift uint64
	// quantum is the step between the smallest classes. Redis and Valkey build with 8.
	quantum  uint64
	pageSize uint64
	// padding is the room that lets a large block start at a random cache line.
	padding uint64
}

// chooseLayout returns the layout that most extents fit.
func chooseLayout(extents []extent, pageSize uint64) (best layout) {
	most := -1
	for _, shifts := range [][2]uint64{{17, 20}, {16, 18}, {15, 17}} { // 5.3; 5.1 and 5.2; 5.0
		for _, quantum := range []uint64{16, 8} {
			l, fitting := layout{stateShift: shifts[0], classShift: shifts[1], quantum: quantum, pageSize: pageSize}, 0
			for _, e := range extents {
				if l.isFree(e) || l.classOf(e) != e.class {
					continue
				}
				size := l.classSize(e.class)
				if l.isUsualLength(e, size) {
					fitting++
				}
				if !e.isSlab() && size >= largePages*pageSize && (e.address != e.Start || e.Len() > size) {
					l.padding = pageSize
				}
			}
			if fitting > most {
				best, most = l, fitting
			}
		}
	}
	return best
}

// isUsualLength knows that a slab is the fewest pages that its slots fill, unless the option slab_sizes is set.
func (l layout) isUsualLength(e extent, size uint64) bool {
	if e.isSlab() {
		return e.Len() == max(size, size>>bits.TrailingZeros64(size)*l.pageSize)
	}
	return e.Len() > l.classSize(max(e.class, 1)-1) && e.Len() <= size+l.pageSize
}

func (l layout) classOf(e extent) uint64 { return e.bits >> l.classShift & 0xff }

// isFree is also true of an extent that is active, but waits in a cache.
func (l layout) isFree(e extent) bool {
	return e.bits&(1<<l.classShift-1)>>l.stateShift != 0 || l.classOf(e) >= maxClass
}

func (l layout) freeSlots(e extent) uint64 {
	return e.bits >> (l.classShift + 8) & (2*l.pageSize/minSize - 1)
}

// classSize knows that there are four classes of one quantum each, and then four to each doubling.
func (l layout) classSize(class uint64) uint64 {
	if l.quantum > minSize {
		if class == 0 {
			return minSize
		}
		class--
	}
	if class < 4 {
		return (class + 1) * l.quantum
	}
	return (5 + class%4) * l.quantum << (class/4 - 1)
}
