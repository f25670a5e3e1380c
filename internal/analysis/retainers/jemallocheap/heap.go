// Package jemallocheap walks the heap of jemalloc 5.
//
// Its radix tree leads from each page to an extent, which is free, one large block, or a slab with
// a bitmap of its free slots. Blocks in thread caches are in use as far as the extents know.
package jemallocheap

import (
	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

type span = heapwalk.Range

// The page size is chosen when jemalloc is built, and may be larger than the kernel's.
var treeShapes = []heapwalk.PageMap{heapwalk.NewPageMap(12), heapwalk.NewPageMap(14), heapwalk.NewPageMap(16)}

type walker struct {
	*heapwalk.Process
	heapwalk.Slabs
	// noCaches is memory that is free, or whose blocks are too small for a thread cache.
	noCaches []span
}

// Walk is a heapwalk.Walker.
func Walk(p *heapwalk.Process) (*heapwalk.Heap, error) {
	w := &walker{Process: p}
	bases := w.findBaseBlocks()
	if len(bases) == 0 {
		return nil, heapwalk.ErrNotFound
	}
	trees := heapwalk.FindPageMaps(p, p.Globals, treeShapes, func(entry, pageShift uint64) span {
		if record := recordOf(entry); memimage.Covers(bases, record) {
			return readExtent(p.Image, entry, pageShift).span
		}
		return span{}
	})
	if len(trees) == 0 {
		return nil, heapwalk.ErrNotFound
	}
	w.Metadata = bases
	for _, tree := range trees {
		w.Metadata, w.Anchors = append(w.Metadata, tree.Top()), append(w.Anchors, tree.Root)
		w.claimLookups(tree)
		if err := w.addExtents(tree); err != nil {
			return nil, err
		}
	}
	if err := w.freeCached(); err != nil {
		return nil, err
	}
	return w.Heap(p.Image)
}

// findBaseBlocks finds the memory of jemalloc's own records. Each piece starts with its size, a
// link, and an extent of no arena that describes its unused end.
func (w *walker) findBaseBlocks() (blocks []span) {
	const extentAt, noArena = 16, 1<<12 - 1
	for _, area := range w.Anonymous(w.Claimed) {
		for block, size := range w.Image.Aligned(area, memimage.PageSize) {
			if size%memimage.PageSize != 0 || size > area.End-block || w.Image.Word(block+extentAt)&noArena != noArena {
				continue
			}
			unused, left := w.Image.Word(block+extentAt+addressAt), w.Image.Word(block+extentAt+sizeAt)
			if unused > block && left < size && unused+left == block+size {
				blocks = append(blocks, span{Start: block, End: block + size})
			}
		}
	}
	return memimage.Merge(blocks)
}

// claimLookups claims each thread's cache of the tree's leaves, whose keys are addresses in the heap.
func (w *walker) claimLookups(tree heapwalk.PageMap) {
	for _, tls := range w.TLS {
		for addr, key := range w.Image.Words(tls) {
			slot, rest := key>>(tree.PageShift+tree.LeafBits), key%(1<<(tree.PageShift+tree.LeafBits))
			if leaf := w.Image.Word(addr + 8); rest == 0 && slot < tree.Leaves && leaf != 0 && leaf == w.Image.Word(tree.Root+8*slot) {
				w.Metadata = append(w.Metadata, span{Start: addr, End: addr + 8})
			}
		}
	}
}

func (w *walker) addExtents(tree heapwalk.PageMap) error {
	var extents []extent
	var end uint64
	for page, entry := range tree.Entries(w.Image) {
		if recordOf(entry) == 0 || page < end {
			continue
		}
		e := readExtent(w.Image, entry, tree.PageShift)
		if e.Start != page || e.End <= e.Start || recordOf(tree.At(w.Image, e.End-1)) != e.record {
			return heapwalk.Invalid("the radix tree maps a page to an extent that does not match it")
		}
		extents, w.Pool, end = append(extents, e), append(w.Pool, e.span), e.End
	}
	l := chooseLayout(extents, 1<<tree.PageShift)
	for _, e := range extents {
		if l.isFree(e) {
			w.noCaches = append(w.noCaches, e.span)
		} else if err := w.addExtent(e, l); err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) addExtent(e extent, l layout) error {
	size := l.classSize(e.class)
	if l.classOf(e) != e.class {
		return heapwalk.Invalid("an extent's size class differs from the radix tree's")
	}
	if !e.isSlab() {
		// From 5.3.1 a large block is as long as its pages, and no longer rounded up to its class.
		size = min(size, e.Len()-l.padding)
		if e.address+size > e.End {
			return heapwalk.Invalid("a block does not fit into its extent")
		}
		_, err := w.Add(w.Image, e.address, size, 1)
		return err
	}
	count := e.Len() / size
	if count == 0 || count > l.pageSize/minSize {
		return heapwalk.Invalid("a slab's size does not match its block count and block size")
	}
	slab, err := w.Add(w.Image, e.Start, size, count)
	if err != nil {
		return err
	}
	var free uint64
	for first := uint64(0); first < count; first += 64 {
		for slot, bits := first, w.Image.Word(e.record+bitmapAt+first/8); bits != 0; slot, bits = slot+1, bits>>1 {
			if bits&1 != 0 {
				w.Free(slab, e.Start+slot*size)
				free++
			}
		}
	}
	if want := l.freeSlots(e); free != want || free > count {
		return heapwalk.Invalid("a slab's count of free blocks differs from its bitmap")
	}
	if size < minCacheSize {
		w.noCaches = append(w.noCaches, e.span)
	}
	return nil
}
