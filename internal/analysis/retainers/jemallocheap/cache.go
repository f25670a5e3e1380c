package jemallocheap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	// A cache has a bin of three words for each size class. The bins' stacks follow one another in one block.
	binSize = 24
	// minCacheSize is less than any struct that contains the bins.
	minCacheSize = 1024
	maxBins      = 256
)

// cache is a tcache_t.
type cache struct {
	// stacks is an address in the block that has them.
	stacks uint64
	// filled is the part of each stack that has blocks.
	filled []span
}

// freeCached frees the blocks in thread caches, and the caches' own. Only builds with statistics
// keep a list of caches, and one may be in static or dynamic TLS or in a block, so they are searched for.
func (w *walker) freeCached() error {
	var caches []cache
	for _, area := range w.Anonymous(memimage.Merge(slices.Concat(w.noCaches, w.Metadata))) {
		var next uint64
		for addr, value := range w.Image.Words(area) {
			if addr < next || value%8 != 0 || value>>48 != 0 {
				continue
			}
			c, end := w.readCache(addr, value)
			if end == 0 {
				c, end = w.readOldCache(addr, value)
			}
			if end == 0 {
				continue
			}
			next = end
			// A thread that ends empties its cache, and frees its stacks, but may leave the bins behind.
			if len(c.filled) > 0 || w.At(addr).Count > 0 || slices.ContainsFunc(w.TLS, func(tls span) bool { return tls.Contains(addr) }) {
				caches = append(caches, c)
			}
		}
	}
	for _, c := range caches {
		for _, stack := range c.filled {
			for _, block := range w.Image.Words(stack) {
				if !w.Free(w.At(block), block) {
					return heapwalk.Invalid("a thread's cache has an entry that is not a block, or was freed twice")
				}
			}
		}
	}
	for _, c := range caches {
		if slab := w.At(c.stacks); slab.Count > 0 {
			if block := c.stacks - (c.stacks-slab.Start)%slab.Size; w.Free(slab, block) {
				w.Metadata = append(w.Metadata, span{Start: block, End: block + slab.Size})
			}
		}
	}
	return nil
}

// readCache reads the layout of 5.3, and returns its end, or 0. The cache points at its slow part,
// which lies close by and points back. Each bin is:
//
//	void **stack_head;
//	uint64_t nrequests;
//	uint16_t low_bits_low_water, low_bits_full, low_bits_empty;
func (w *walker) readCache(addr, slow uint64) (c cache, end uint64) {
	const maxDistance, maxSlowSize, lowBitsAt = 16 << 10, 1024, 16
	im, bins := w.Image, addr+8
	limits := func(bin uint64) (full, empty uint16) {
		word := im.Word(bin + lowBitsAt)
		return uint16(word >> 16), uint16(word >> 32)
	}
	if slow-addr+maxDistance > 2*maxDistance || slow == addr {
		return c, 0
	}
	var previous uint64
	for end = bins; end < bins+maxBins*binSize; end += binSize {
		head := im.Word(end)
		full, empty := limits(end)
		top := head + uint64(empty-uint16(head))
		bottom := top - uint64(empty-full)
		if head == 0 || head%8 != 0 || (full|empty)%8 != 0 || head < bottom {
			break
		}
		if full == empty { // the bin is turned off
			continue
		}
		if previous == 0 {
			c.stacks = bottom
		} else if bottom != previous {
			break
		}
		previous = top
		if head < top {
			c.filled = append(c.filled, span{Start: head, End: top})
		}
	}
	if previous != 0 && im.Word(c.stacks-8) == beforeStacks {
		for _, value := range im.Words(span{Start: slow, End: slow + maxSlowSize}) {
			if value == addr {
				return c, end
			}
		}
	}
	return c, 0
}

// beforeStacks is cache_bin_preceding_junk.
const beforeStacks = 0x7a7a7a7a7a7a7a7a

// readOldCache reads the layout of 5.0 to 5.2, given the last word of its first bin:
//
//	int32_t low_water, ncached;
//	uint64_t nrequests;
//	void **avail;  // the end of the stack
//
// Other fields lie between the bins of the small classes and those of the large.
func (w *walker) readOldCache(addr, avail uint64) (c cache, end uint64) {
	const (
		availAt, minSmallBins, maxGap = 16, 36, 256
		maxStack, minStack            = 8 * 200, 8 * 20
	)
	im := w.Image
	if im.Word(addr+binSize) != avail+maxStack || im.Word(addr+2*binSize) != avail+2*maxStack {
		return c, 0
	}
	c.stacks = avail - maxStack
	previous := c.stacks
	readBins := func(from uint64) (end uint64) {
		for end = from; end < from+maxBins*binSize; end += binSize {
			avail, counts := im.Word(end), im.Word(end-availAt)
			size, cached, lowWater := avail-previous, 8*(counts>>32), int64(int32(counts))
			if size < minStack || size > maxStack || cached > size || lowWater < -1 || 8*lowWater > int64(size) {
				break
			}
			previous = avail
			if cached > 0 {
				c.filled = append(c.filled, span{Start: avail - cached, End: avail})
			}
		}
		return end
	}
	if end = readBins(addr); end < addr+minSmallBins*binSize {
		return c, 0
	}
	for large, value := range im.Words(span{Start: end, End: end + maxGap}) {
		if value == previous+minStack {
			return c, readBins(large)
		}
	}
	return c, end
}
