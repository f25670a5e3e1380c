package retainers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	maxPauses = 4
	// The analysis needs so much for each block beside the copy, and later in its place.
	bytesBesideCopy, bytesAfterCopy = 8, 100
)

type span = memimage.Range

// heap is a copy of a process with its blocks.
type heap struct {
	*moment
	// walked joins the heaps of all allocators. It has nothing in a partial heap.
	walked heapwalk.Heap
	blocks []span
	index  blockIndex
	// owned is the memory that is no root, sorted and disjoint.
	owned []span
	// samples holds the tracked blocks by their index.
	samples map[uint32]*aggregate.Block
	partial bool
	// uncertain means that a malloc which may be in use was not walked.
	uncertain bool
}

// captureHeap pauses p again while the copy may have caught an allocator halfway through a change.
func captureHeap(ctx context.Context, p *proc.Process, files *modules, options Options, result *Result) (*heap, error) {
	pauser, err := newPauser(p, options, files)
	if err != nil {
		return nil, err
	}
	defer pauser.buffer.Close()
	for {
		isLast := result.Pauses+1 == maxPauses
		m, err := pauser.pause(ctx, result)
		if errors.Is(err, errThreadsChanged) && !isLast {
			continue
		} else if err != nil {
			return nil, err
		}
		files.load(m.image.Mappings)
		if w := walkAll(m, files); isLast || m.exiting || !w.isDoubtful() && !errors.Is(w.err, heapwalk.ErrInvalid) {
			return w.heap(options.Tracked != nil, result)
		}
	}
}

// heapOf finds the blocks in a moment that cannot be repeated, such as that of a core.
func heapOf(m *moment, files *modules, result *Result) (*heap, error) {
	return walkAll(m, files).heap(false, result)
}

// heap makes do with the tracked blocks, if there is sampling, where the allocator cannot be walked.
func (w *walk) heap(isSampled bool, result *Result) (*heap, error) {
	h := &heap{moment: w.moment}
	var other string
	switch {
	case w.err == nil:
		h.join(w.heaps, result)
		other = h.evidentReplacement(w.files)
	case isSampled && w.failed != glibc && errors.Is(w.err, heapwalk.ErrInvalid):
		other = w.failed
		result.note("%v", w.explain())
	default:
		return nil, w.explain()
	}
	switch {
	case other == "":
		h.noteOtherAllocators(w.files, result)
		w.noteDoubts(result)
		result.Notes = append(result.Notes, h.walked.Notes...)
	case w.isCore:
		return nil, fmt.Errorf("it uses %s, whose heap cannot be walked: use -p and -d 30s on a running process", human.Text(other))
	case !isSampled:
		return nil, fmt.Errorf("it uses %s, whose heap cannot be walked: add -d 30s to use the blocks sampled in that time", human.Text(other))
	default:
		h, result.Allocator, result.Heaps = &heap{moment: h.moment, partial: true}, other, nil
	}
	result.incomplete, result.Partial, result.RSS = h.incomplete(), h.partial, h.image.RSS
	if h.image.Unreadable > 0 && !h.isCore {
		result.note("%s of memory could not be read, so what it holds has no known holder", human.Bytes(float64(h.image.Unreadable)))
	}
	noteSkipped(h.image.Skipped, result)
	return h, h.prepare()
}

// join splits each allocator's resident memory, and puts their blocks together.
func (h *heap) join(heaps []namedHeap, result *Result) {
	var all []*heapwalk.Heap
	var names []string
	for _, one := range heaps {
		all = append(all, one.Heap)
		if one.Unused && len(heaps) > 1 {
			continue
		}
		rss := HeapRSS{Allocator: one.name, Live: h.image.ResidentIn(one.Blocks), Free: one.FreeResident}
		rss.Overhead = max(h.image.ResidentIn(one.Owned), rss.Live+rss.Free) - rss.Live - rss.Free
		result.Heaps, names = append(result.Heaps, rss), append(names, one.name)
	}
	h.walked, result.Allocator = *heapwalk.Join(all...), strings.Join(names, "+")
	h.blocks, h.owned = h.walked.Blocks, h.walked.Owned
}

// incomplete reports whether a block that no root reaches may yet have a holder.
func (h *heap) incomplete() bool {
	return h.partial || h.uncertain || h.image.Unreadable > 0 || slices.ContainsFunc(h.image.Skipped, mayBeHeap)
}

// prepare indexes the blocks, and joins the tracked ones to them.
func (h *heap) prepare() error {
	h.image.Trim()
	if h.partial {
		h.useTracked()
	}
	if len(h.blocks) > heapwalk.MaxBlocks {
		return fmt.Errorf("%d blocks are more than the limit of %d", len(h.blocks), heapwalk.MaxBlocks)
	}
	count := uint64(len(h.blocks))
	if err := memimage.CheckRoom(max(count*bytesBesideCopy+h.image.Size(), count*bytesAfterCopy) - h.image.Size()); err != nil {
		return err
	}
	h.index = newBlockIndex(h.blocks)
	h.samples = make(map[uint32]*aggregate.Block, len(h.tracked))
	for i := range h.tracked {
		sample := &h.tracked[i]
		block, ok := h.index.find(sample.Address)
		if ok && (h.blocks[block].Start == sample.Address || h.walked.PadsForAlignment) && sample.Size <= h.blocks[block].End-sample.Address {
			h.samples[block] = sample
		}
	}
	return nil
}

func (h *heap) useTracked() {
	h.tracked = slices.SortedFunc(slices.Values(h.tracked), func(a, b aggregate.Block) int { return cmp.Compare(a.Address, b.Address) })
	for _, sample := range h.tracked {
		block := span{Start: sample.Address, End: sample.Address + max(sample.Size, 1)}
		if last := len(h.blocks) - 1; block.End > block.Start && (last < 0 || h.blocks[last].End <= block.Start) {
			h.blocks = append(h.blocks, block)
		}
	}
	h.owned = slices.Clone(h.blocks)
}

// amount is what a block counts for: in a partial heap, the unsampled blocks like it too.
func (h *heap) amount(block uint32) Amount {
	if h.partial {
		return h.estimate(block)
	}
	return Amount{Objects: 1, Bytes: float64(h.blocks[block].Len())}
}

func (h *heap) estimate(block uint32) Amount {
	sample := h.samples[block]
	if sample == nil {
		return Amount{}
	}
	return Amount{Objects: 1 / sample.Probability, Bytes: float64(h.blocks[block].Len()) / sample.Probability}
}

// atNextHeader reports whether a pointer into a block may be the allocator's own to its neighbour.
func (h *heap) atNextHeader(pointer uint64, block uint32) bool {
	return h.walked.Links != nil && h.walked.Links.MayBeLink(pointer, h.blocks[block])
}
