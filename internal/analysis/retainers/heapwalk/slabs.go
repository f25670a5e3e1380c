package heapwalk

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"sort"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// MaxBlocks is the limit on the blocks of a process.
const MaxBlocks = 1 << 30

// Slab is a row of slots of one size. A large block is a slab of one.
type Slab struct {
	Start, Size, Count uint64
	firstBit           uint64
}

// Range is the slab's slots.
func (s Slab) Range() Range { return Range{Start: s.Start, End: s.Start + s.Size*s.Count} }

// Slabs builds the Heap of an allocator with size classes. Every slot is a block until it is freed.
type Slabs struct {
	// Pool is the memory that blocks are cut from, and Metadata is the allocator's own records,
	// which may lie in the Pool. Both may be in any order.
	Pool, Metadata []Range
	Anchors        []uint64

	slabs  []Slab
	freed  []uint64
	slots  uint64
	sorted bool
}

// Add adds a slab, which must lie in mapped memory.
func (s *Slabs) Add(im *memimage.Image, start, size, count uint64) (Slab, error) {
	slab := Slab{Start: start, Size: size, Count: count, firstBit: s.slots}
	if count == 0 {
		return slab, nil
	}
	if size == 0 || size >= 1<<addressBits/count || im.MappingAt(start) == nil || im.MappingAt(slab.Range().End-1) == nil {
		return slab, Invalid("a slab's blocks are not in mapped memory")
	}
	s.slots += count
	if s.slots > MaxBlocks {
		return slab, Invalid(fmt.Sprintf("it has more than the limit of %d blocks", MaxBlocks))
	}
	s.slabs, s.sorted = append(s.slabs, slab), false
	s.freed = append(s.freed, make([]uint64, int(s.slots+63)/64-len(s.freed))...)
	return slab, nil
}

func (s *Slabs) sort() {
	if !s.sorted {
		slices.SortFunc(s.slabs, func(a, b Slab) int { return cmp.Compare(a.Start, b.Start) })
		s.sorted = true
	}
}

// At returns the slab that contains addr, or one with no slots.
func (s *Slabs) At(addr uint64) Slab {
	s.sort()
	i := sort.Search(len(s.slabs), func(i int) bool { return s.slabs[i].Start > addr }) - 1
	if i < 0 || !s.slabs[i].Range().Contains(addr) {
		return Slab{}
	}
	return s.slabs[i]
}

// Free reports whether a block of slab started at addr. It is then a block no more.
func (s *Slabs) Free(slab Slab, addr uint64) bool {
	if !slab.Range().Contains(addr) || (addr-slab.Start)%slab.Size != 0 {
		return false
	}
	bit := slab.firstBit + (addr-slab.Start)/slab.Size
	if s.freed[bit/64]>>(bit%64)&1 != 0 {
		return false
	}
	s.freed[bit/64] |= 1 << (bit % 64)
	return true
}

// FreeList frees the blocks of a list that is linked through their first words, and counts them.
// They must be in slab, or in any if that is nil.
func (s *Slabs) FreeList(im *memimage.Image, slab *Slab, head uint64) (count uint64, err error) {
	var in Slab
	for block := head; block != 0; block = im.Word(block) {
		if slab != nil {
			in = *slab
		} else if !in.Range().Contains(block) {
			in = s.At(block)
		}
		if !s.Free(in, block) {
			return count, Invalid("a free list has an entry that is not a block of its slab, or was freed twice")
		}
		count++
	}
	return count, nil
}

// Heap lists the slots that were not freed.
func (s *Slabs) Heap(im *memimage.Image) (*Heap, error) {
	s.sort()
	live := s.slots
	for _, word := range s.freed {
		live -= uint64(bits.OnesCount64(word))
	}
	blocks, err := NewBlocks(live)
	if err != nil {
		return nil, err
	}
	s.Metadata = memimage.Merge(s.Metadata)
	for i, slab := range s.slabs {
		if i > 0 && slab.Start < s.slabs[i-1].Range().End {
			return nil, Invalid("two slabs overlap")
		}
		for slot := range slab.Count {
			if bit, start := slab.firstBit+slot, slab.Start+slot*slab.Size; s.freed[bit/64]>>(bit%64)&1 == 0 {
				blocks = append(blocks, Range{Start: start, End: start + slab.Size})
			}
		}
		s.Pool = append(s.Pool, slab.Range())
	}
	s.Pool = memimage.Merge(s.Pool)
	var resident uint64
	for _, pool := range s.Pool {
		for _, part := range pool.Without(s.Metadata) {
			resident += im.Resident(part)
		}
	}
	return &Heap{
		Blocks: blocks, Anchors: s.Anchors, Owned: memimage.Merge(slices.Concat(s.Pool, s.Metadata)),
		FreeResident: resident - min(resident, im.ResidentIn(blocks)),
	}, nil
}
