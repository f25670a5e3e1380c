package tcmallocheap

import (
	"maps"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// freeTransferCaches reads these fields of each CentralFreeList:
//
//	size_t size_class;
//	Span empty, nonempty;
//	size_t num_spans, counter;
//	struct { void *head, *tail; } tc_slots[64];
//	int32_t used_slots;
func (w *walker) freeTransferCaches() error {
	const slotsAt, slotSize, slots = 2*spanSize + 16, 16, 64
	const usedAt = slotsAt + slots*slotSize
	for _, list := range slices.Sorted(maps.Keys(w.central)) {
		used := w.Image.Uint32(list + usedAt)
		if w.Image.Word(list-8) != w.central[list] || used > slots {
			return heapwalk.Invalid("a central free list does not match its spans")
		}
		for slot := range used {
			if _, err := w.FreeList(w.Image, nil, w.Image.Word(list+slotsAt+slot*slotSize)); err != nil {
				return err
			}
		}
	}
	// Slots that are no longer used still point at blocks, also in a class that has no span now.
	// Every list has two rings, which are empty in such a class.
	for _, globals := range w.Globals {
		for addr, value := range w.Image.Words(globals) {
			list := addr - nextAt
			isEmpty := func(ring uint64) bool { return w.Image.Word(ring+nextAt) == ring && w.Image.Word(ring+backAt) == ring }
			if w.central[list] != 0 || value == list && isEmpty(list) && isEmpty(list+spanSize) && w.Image.Word(list-8)-1 < maxClasses {
				w.Metadata = append(w.Metadata, Range{Start: list, End: list + usedAt})
			}
		}
	}
	return nil
}

// freeThreadCaches searches for the caches, since one outlives its thread in the child of a fork.
// One that was deleted is empty. Each starts with a list for every size class:
//
//	void *list;
//	uint32_t length, lowater, max_length, length_overages;
//	int32_t size;
func (w *walker) freeThreadCaches(sizes []uint64) error {
	const lengthAt, sizeAt, listSize = 8, 24, 32
	isCache := func(cache uint64) bool {
		for class, size := range sizes {
			if class > 0 && w.Image.Uint32(cache+uint64(class)*listSize+sizeAt) != size {
				return false
			}
		}
		return true
	}
	var found bool
	for _, area := range w.Anonymous(memimage.Merge(slices.Concat(w.Pool, w.Metadata, w.Claimed))) {
		for addr, value := range w.Image.Words(area) {
			cache := addr - listSize - sizeAt
			if uint64(uint32(value)) != sizes[1] || !isCache(cache) {
				continue
			}
			found = true
			w.Metadata = append(w.Metadata, Range{Start: cache, End: cache + uint64(len(sizes))*listSize})
			for class := uint64(1); class < uint64(len(sizes)); class++ {
				list := cache + class*listSize
				length, err := w.FreeList(w.Image, nil, w.Image.Word(list))
				if err != nil {
					return err
				}
				if want := w.Image.Uint32(list + lengthAt); length != want {
					return heapwalk.Invalid("a thread's cache has another number of blocks than it counts")
				}
			}
		}
	}
	if !found && len(w.central) > 0 {
		return heapwalk.Invalid("no thread's cache was found")
	}
	return nil
}
