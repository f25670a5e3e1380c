// Package heapwalk is what the walkers of all allocators share: their interface, and the tables
// that allocators with size classes have in common.
package heapwalk

import (
	"errors"
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/large"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// Range is a range of the target's addresses.
type Range = memimage.Range

var (
	// ErrNotFound means that the allocator was never used, or that its layout is unknown.
	ErrNotFound = errors.New("no heap of a known layout")
	// ErrInvalid means that the heap is corrupt, or was copied in the middle of a change.
	ErrInvalid = errors.New("the heap does not validate")
)

// Invalid returns an ErrInvalid that says why. reason must have no value from the target: in a corrupt
// heap, even a size or a count may be an address, which would reveal the process's layout.
func Invalid(reason string) error { return fmt.Errorf("%w: %s", ErrInvalid, reason) }

// A Walker lists the live blocks of every copy of one allocator in a process. It needs no symbols
// and no version number: it recognises the allocator's structures by their shape, and checks the
// result against the counts that the allocator keeps. It ends on any input.
type Walker func(*Process) (*Heap, error)

// Process is all that a walker may read, so a core serves as well as a live process.
type Process struct {
	Image *memimage.Image
	// Globals has the segments of the program and its libraries, sorted and disjoint.
	Globals []Range
	// TLS has each thread's static thread-local storage; a little more does no harm.
	TLS []Range
	// Claimed is the memory of the allocators that were walked before, sorted and disjoint.
	Claimed []Range
}

// Anonymous returns the process's own memory outside holes, which must be sorted and disjoint.
func (p *Process) Anonymous(holes []Range) (parts []Range) {
	var anonymous []Range
	for _, m := range p.Image.Mappings {
		if memimage.IsAnonymous(&m) {
			anonymous = append(anonymous, Range{Start: m.Start, End: m.End})
		}
	}
	for _, r := range memimage.Merge(anonymous) {
		parts = append(parts, r.Without(holes)...)
	}
	return parts
}

// Heap is what a Walker found.
type Heap struct {
	// Blocks are the usable bytes of each live block, sorted and disjoint.
	Blocks []Range
	// Owned is all the allocator's memory, blocks included, sorted and disjoint. No pointer in it
	// holds anything, unless it is in a block.
	Owned []Range
	// Anchors has an address among the globals of each copy of the allocator.
	Anchors []uint64
	// FreeResident counts the bytes in RAM that could be handed out, those in caches included.
	FreeResident uint64
	// Locked is set if a thread was seen to hold one of the allocator's locks.
	Locked bool
	// Unused is set if the allocator has taken no memory from the system.
	Unused bool
	// PadsForAlignment is set if an aligned allocation may start anywhere in its block.
	PadsForAlignment bool
	// Links is nil unless the allocator's stale pointers in blocks can be told from the program's.
	Links Links
	// Notes are the reasons to doubt the result.
	Notes []string
}

// LinkReach is how far before a block IsStaleLink may read. It reads no other memory outside it.
const LinkReach = 64

// Links recognises the pointers that an allocator leaves behind.
type Links interface {
	// MayBeLink reports whether a pointer into target has the form of the allocator's own.
	MayBeLink(pointer uint64, target Range) bool
	// IsStaleLink reports whether such a word, at addr in block, was left there when block was
	// free. blocks are those of all allocators.
	IsStaleLink(im *memimage.Image, blocks []Range, block Range, addr uint64) bool
}

// Join makes one heap of several, and takes over their slices. Where one allocator's memory is a
// block of another's, the inner blocks take the place of that one, so that no byte counts twice.
func Join(heaps ...*Heap) *Heap {
	all := &Heap{Unused: true}
	for _, h := range heaps {
		all.Blocks = mergeBlocks(all.Blocks, h.Blocks)
		all.Owned, all.Notes = append(all.Owned, h.Owned...), append(all.Notes, h.Notes...)
		all.Anchors = append(all.Anchors, h.Anchors...)
		all.FreeResident += h.FreeResident
		all.Locked, all.Unused = all.Locked || h.Locked, all.Unused && h.Unused
		all.PadsForAlignment = all.PadsForAlignment || h.PadsForAlignment
		if h.Links != nil {
			all.Links = h.Links
		}
	}
	all.Owned = memimage.Merge(all.Owned)
	return all
}

// spareBlocks is room in a list of blocks for those of a small heap, which saves Join a copy.
const spareBlocks = 1 << 14

// NewBlocks returns an empty list with room for count blocks.
func NewBlocks(count uint64) ([]Range, error) {
	if err := memimage.CheckRoom(count * 17); err != nil {
		return nil, err
	}
	return large.Make[Range](0, int(count+spareBlocks)), nil
}

func mergeBlocks(a, b []Range) []Range {
	if len(a) < len(b) {
		a, b = b, a
	}
	if len(b) == 0 {
		return a
	}
	all := slices.Grow(a, len(b))[:len(a)+len(b)]
	for i, j := len(a), len(b); j > 0; {
		if i > 0 && all[i-1].Start > b[j-1].Start {
			all[i+j-1] = all[i-1]
			i--
		} else {
			all[i+j-1] = b[j-1]
			j--
		}
	}
	kept := all[:1]
	for _, block := range all[1:] {
		if last := len(kept) - 1; block.Start >= kept[last].End {
			kept = append(kept, block)
		} else if block.Len() < kept[last].Len() {
			kept[last] = block
		}
	}
	return kept
}
