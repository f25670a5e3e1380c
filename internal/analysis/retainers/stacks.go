package retainers

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	// controlBlockSize is about that of glibc's struct pthread.
	controlBlockSize = 2304
	minStackSize     = 16 << 10
)

// pthreadStack is a stack that glibc made or was given, with the thread's control block near its end.
type pthreadStack struct {
	span
	control span
	guarded bool
}

// findPthreadStacks looks for these fields of struct pthread, inside the stack that they describe:
//
//	void *stackblock;
//	size_t stackblock_size, guardsize, reported_guardsize;
//
// Mappings would not do: the kernel merges a stack with its neighbours, and glibc keeps the
// stacks of threads that have ended, with every pointer that they once had.
func findPthreadStacks(im *memimage.Image, areas []span) (stacks []pthreadStack) {
	for _, area := range areas {
		for addr, base := range im.Words(area) {
			if base%memimage.PageSize != 0 || base > addr || addr-base < minStackSize/2 {
				continue
			}
			size, guard, reported := im.Word(addr+8), im.Word(addr+16), im.Word(addr+24)
			if size <= addr-base || size > area.End-base || addr-base < size/2 || size%16 != 0 ||
				guard%memimage.PageSize != 0 || guard >= size/2 || reported > guard || base+guard < area.Start {
				continue
			}
			stacks = append(stacks, pthreadStack{
				span: span{Start: base, End: base + size}, control: controlBlock(im, addr, base+size),
				guarded: guard > 0 && im.Resident(span{Start: base, End: base + guard}) == 0,
			})
		}
	}
	return stacks
}

// stackOf returns the stack that a thread was started on, or an empty span.
func stackOf(im *memimage.Image, stacks []pthreadStack, t thread) span {
	if i := slices.IndexFunc(stacks, func(s pthreadStack) bool { return s.Contains(t.pointer) }); i >= 0 {
		return stacks[i].span
	}
	if m := im.MappingAt(t.sp); m != nil && m.Path == "[stack]" {
		return span{Start: m.Start, End: m.End}
	}
	return span{}
}
