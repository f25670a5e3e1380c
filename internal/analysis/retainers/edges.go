package retainers

import (
	"context"
	"fmt"
	"math"
	"runtime"
	"sync"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	maxReferences = 1 << 31
	// bytesPerReference covers an edge, its offset, its reverse, and the room that a growing slice wastes.
	bytesPerReference = 18
	blocksPerBatch    = 8 << 10
	maxScanners       = 8
	// farOffset stands for the offset of every word that is further into its block.
	farOffset = math.MaxUint8
)

// batch is the edges of a row of blocks.
type batch struct {
	counts, targets []uint32
	offsets         []uint8
}

// addBlocks adds a node for each block. Scanners take turns at the batches, so those come in order,
// and the edges take the place of the memory that they were read from.
func (g *graph) addBlocks(ctx context.Context, h *heap) error {
	scanners := min(runtime.GOMAXPROCS(0), maxScanners)
	full, empty := make([]chan *batch, scanners), make([]chan *batch, scanners)
	var running sync.WaitGroup
	for i := range scanners {
		full[i], empty[i] = make(chan *batch, 2), make(chan *batch, 2)
		empty[i] <- &batch{}
		empty[i] <- &batch{}
		image := h.image.Reader()
		running.Go(func() {
			first := i * blocksPerBatch
			for b := range empty[i] {
				if first < len(h.blocks) {
					b.scan(h, image, h.blocks[first:min(first+blocksPerBatch, len(h.blocks))])
					full[i] <- b
				}
				first += scanners * blocksPerBatch
			}
		})
	}
	defer func() {
		for _, c := range empty {
			close(c)
		}
		running.Wait()
	}()
	for i, checked := 0, 0; g.Len() < len(h.blocks); i = (i + 1) % scanners {
		h.image.ReleaseBelow(h.blocks[g.Len()].Start - heapwalk.LinkReach)
		b := <-full[i]
		if references := len(g.offsets) + len(b.targets); references-checked >= checkEvery {
			if err := checkLimits(ctx, uint64(references)); err != nil {
				return err
			}
			checked = references
		}
		targets := b.targets
		for _, count := range b.counts {
			g.AddNode(targets[:count])
			targets = targets[count:]
		}
		g.offsets = append(g.offsets, b.offsets...)
		empty[i] <- b
	}
	return nil
}

func (b *batch) scan(h *heap, image *memimage.Image, blocks []span) {
	b.counts, b.targets, b.offsets = b.counts[:0], b.targets[:0], b.offsets[:0]
	for _, block := range blocks {
		previous, before := block, len(b.targets)
		for addr, value := range image.Words(block) {
			if block.Contains(value) || previous.Contains(value) {
				continue
			}
			target, ok := h.index.find(value)
			if !ok || h.atNextHeader(value, target) && h.walked.Links.IsStaleLink(image, h.blocks, block, addr) {
				continue
			}
			previous = h.blocks[target]
			b.targets, b.offsets = append(b.targets, target), append(b.offsets, uint8(min((addr-block.Start)/8, farOffset)))
		}
		b.counts = append(b.counts, uint32(len(b.targets)-before))
	}
}

func checkLimits(ctx context.Context, references uint64) error {
	if references >= maxReferences {
		return fmt.Errorf("the heap has more than the limit of %d references", maxReferences)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return memimage.CheckRoom(references * bytesPerReference)
}

// offsetOf returns where a block's first pointer to another is, if that is before limit, and
// within its first 2 KiB.
func (g *graph) offsetOf(from, to uint32, limit uint64) (offset uint64, ok bool) {
	offsets := g.offsets[g.FirstEdge(from):]
	for i, target := range g.Edges(from) {
		if offset = 8 * uint64(offsets[i]); offset >= min(limit, 8*farOffset) {
			break
		}
		if target == to {
			return offset, true
		}
	}
	return 0, false
}

// linkAt returns the block that the word at such an offset points to. Of several pointers in a row
// to one block, only the first is known.
func (g *graph) linkAt(from uint32, offset uint64) (to uint32, ok bool) {
	offsets := g.offsets[g.FirstEdge(from):]
	for i, target := range g.Edges(from) {
		if at := 8 * uint64(offsets[i]); at >= min(offset, 8*farOffset) {
			return target, at == offset && offsets[i] != farOffset && target != from
		}
	}
	return 0, false
}
