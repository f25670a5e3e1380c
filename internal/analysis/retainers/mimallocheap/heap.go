// Package mimallocheap walks the heap of mimalloc 2 and 3.
//
// Both cut memory into slices, and join those into pages. A page has blocks of one size, and three
// lists of those that are free. Version 2 describes its pages at the start of each segment, and
// version 3 has a page map. Secure and debug builds encode their lists, and do not validate.
package mimallocheap

import (
	"maps"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

type span = heapwalk.Range

const (
	sliceShift = 16
	sliceSize  = 1 << sliceShift
)

// Walk is a heapwalk.Walker.
func Walk(p *heapwalk.Process) (*heapwalk.Heap, error) {
	var heaps []*heapwalk.Heap
	copies := findSegments(p)
	for _, secret := range slices.Sorted(maps.Keys(copies)) {
		heap, err := walkSegments(p.Image, copies[secret])
		if err != nil {
			return nil, err
		}
		heap.Anchors, heaps = []uint64{secret}, append(heaps, heap)
	}
	for _, globals := range p.Globals {
		for _, pages := range findPageMaps(p.Image, globals) {
			heap, err := walkPageMap(p.Image, pages, findArenas(p.Image, globals))
			if err != nil {
				return nil, err
			}
			heap.Anchors, heaps = []uint64{globals.Start}, append(heaps, heap)
		}
	}
	if len(heaps) == 0 {
		return nil, heapwalk.ErrNotFound
	}
	heap := heapwalk.Join(heaps...)
	heap.PadsForAlignment = true
	return heap, nil
}

// page is a mi_page_t.
type page struct {
	start, blockSize uint64
	// capacity counts the slots that have been put to use, of those reserved. used counts the
	// blocks, and those in threadFree.
	used, capacity, reserved    uint64
	free, localFree, threadFree uint64
}

func (p page) addTo(slabs *heapwalk.Slabs, im *memimage.Image) error {
	if p.capacity > p.reserved {
		return heapwalk.Invalid("a page has more blocks than it has reserved")
	}
	slab, err := slabs.Add(im, p.start, p.blockSize, p.capacity)
	if err != nil {
		return err
	}
	var free uint64
	for _, head := range []uint64{p.free, p.localFree} {
		length, err := slabs.FreeList(im, &slab, head)
		if err != nil {
			return err
		}
		free += length
	}
	if p.used+free != p.capacity {
		return heapwalk.Invalid("a page's used and free blocks do not add up to its capacity")
	}
	const flags = 3
	_, err = slabs.FreeList(im, &slab, p.threadFree&^flags)
	return err
}
