// Package glibcheap lists the live blocks of glibc's malloc in a copy of a 64-bit process.
//
// It needs no symbols and no version number. The allocator's structures are recognised by their
// shape, and the result is checked against the totals that the allocator keeps.
package glibcheap

import (
	"cmp"
	"errors"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// Range is a range of the target's addresses.
type Range = memimage.Range

// ErrLookalikes means that the search for the true mapped chunks reached its limit.
var ErrLookalikes = errors.New("malloc's mapped chunks cannot be told from other data, or one is damaged")

type walker struct {
	heapwalk.Heap
	process *heapwalk.Process
	im      *memimage.Image
	// arenas has every arena of every copy of glibc in the process.
	arenas   []*arena
	segments []segment
	// notBlocks marks, by index into Blocks, the chunks that only look as if they were in use.
	notBlocks []bool
	linking   linking
	binned    []uint64
}

// Walk is a heapwalk.Walker.
func Walk(p *heapwalk.Process) (*heapwalk.Heap, error) {
	w := &walker{process: p, im: p.Image}
	if err := w.findArenas(); err != nil {
		return nil, err
	}
	if err := w.findSegments(); err != nil {
		return nil, err
	}
	mapped, err := w.findMappedChunks()
	if err != nil {
		return nil, err
	}
	if err := w.listBlocks(mapped); err != nil {
		return nil, err
	}
	if err := w.dropCached(p.TLS); err != nil {
		return nil, err
	}
	w.Unused = len(w.segments) == 0 && len(mapped) == 0
	heap := w.Heap
	links := &links{binned: w.binned}
	for _, a := range w.arenas {
		links.arenas = append(links.arenas, a.Range)
	}
	links.arenas, heap.Links = memimage.Merge(links.arenas), links
	return &heap, nil
}

func (w *walker) listBlocks(mapped []Range) error {
	slices.SortFunc(w.segments, func(a, b segment) int { return cmp.Compare(a.Start, b.Start) })
	count := len(mapped)
	for i, s := range w.segments {
		count += s.chunks
		if i > 0 && s.Start < w.segments[i-1].End {
			return heapwalk.Invalid("two arenas overlap")
		}
	}
	var err error
	if w.Blocks, err = heapwalk.NewBlocks(uint64(count)); err != nil {
		return err
	}
	for _, s := range w.segments {
		for len(mapped) > 0 && mapped[0].Start < s.Start {
			w.Blocks, mapped = append(w.Blocks, mapped[0]), mapped[1:]
		}
		if err := w.listSegment(s); err != nil {
			return err
		}
	}
	w.Blocks = append(w.Blocks, mapped...)
	return nil
}

type links struct {
	// binned has the free chunks that are in a bin, sorted, and arenas have the bins.
	binned []uint64
	arenas []Range
}

// MayBeLink knows that a link points at a chunk's header, which overlaps the last word of the block before.
func (*links) MayBeLink(pointer uint64, target Range) bool {
	return pointer%headerSize == 0 && pointer == target.End-sizeAt && target.Len()%headerSize == sizeAt
}

// IsStaleLink goes by the word beside it too: one word alone proves nothing, but links come in pairs.
func (l *links) IsStaleLink(im *memimage.Image, blocks []Range, block Range, addr uint64) bool {
	link, partner := im.Word(addr), im.Word(addr^8)
	// A chunk has up to two pairs after its header. Further in are the remains of merged chunks.
	isHeader := func(chunk uint64) bool {
		head := im.Word(chunk + sizeAt)
		return head&(sizeAt|isMapped) == 0 && head >= minChunkSize && head < 1<<32
	}
	if pair := addr &^ (headerSize - 1); !isHeader(pair-headerSize) && !isHeader(pair-2*headerSize) {
		return false
	}
	_, isChunk := blockAt(blocks, partner+headerSize)
	_, isBinned := slices.BinarySearch(l.binned, partner)
	return isChunk || link == block.Start-headerSize || isBinned || memimage.Covers(l.arenas, partner)
}

// blockAt returns the index of the block that starts at addr.
func blockAt(blocks []Range, addr uint64) (index int, ok bool) {
	return slices.BinarySearchFunc(blocks, addr, func(block Range, addr uint64) int { return cmp.Compare(block.Start, addr) })
}

// isFreeLink reports whether p is a bin or a chunk in one.
func isFreeLink(im *memimage.Image, p uint64) bool {
	return p != 0 && p%8 == 0 && im.Word(im.Word(p+forwardAt)+backAt) == p && im.Word(im.Word(p+backAt)+forwardAt) == p
}
