package retainers

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/dominator"
	"github.com/allocprof/allocprof/internal/analysis/retainers/large"
)

// checkEvery is how many steps pass between looks at the context and the limits.
const checkEvery = 1 << 20

// graph has a node for each block, then for each root, then one that holds what no root reaches,
// and last one above all those roots.
type graph struct {
	*dominator.Graph
	// offsets has, for each edge from a block, the number of its word there.
	offsets []uint8
	roots   []root
	// reachedBy tells for each block which roots lead to it.
	reachedBy []rootSet
	top       uint32
}

// rootSet holds the two nearest roots, in their order, each as its index plus one.
type rootSet struct {
	first, second uint32
	more          bool
}

// add reports whether the set changed, which it does at most three times.
func (s *rootSet) add(root uint32) bool {
	switch {
	case s.more || s.first == root || s.second == root:
		return false
	case s.first == 0:
		s.first = root
	case s.second == 0:
		s.first, s.second = min(s.first, root), max(s.first, root)
	default:
		s.more = true
	}
	return true
}

// buildGraph is the last to read the copy of the memory, and releases it.
func buildGraph(ctx context.Context, h *heap, roots []root) (*graph, error) {
	edges := 2 * len(h.blocks) // room that is not used costs nothing
	g := &graph{Graph: dominator.NewGraph(len(h.blocks)+len(roots)+2, edges), offsets: make([]uint8, 0, edges), roots: roots}
	if err := g.addBlocks(ctx, h); err != nil {
		return nil, err
	}
	h.image.Release()
	h.index = blockIndex{}
	g.reachedBy = large.Make[rootSet](len(h.blocks), len(h.blocks))
	g.reachFrom(false)
	g.detachUnreached()
	g.reachFrom(true)
	g.detachUnreached()
	lost := root{name: Unreachable, blocks: g.headsOfLost()}
	if h.incomplete() {
		lost.name = HolderUnknown
	}
	g.roots = append(g.roots, lost)
	var all []uint32
	for _, r := range g.roots {
		all = append(all, g.AddNode(r.blocks))
	}
	g.top = g.AddNode(all)
	return g, context.Cause(ctx)
}

// reachFrom fills in reachedBy from the strong roots or from the weak ones, which hold only the
// blocks that the strong ones have not reached. It goes breadth first, so near roots come first.
func (g *graph) reachFrom(weak bool) {
	type step struct{ block, root uint32 }
	var level, next []step
	for i := range g.roots {
		if r := &g.roots[i]; r.weak == weak {
			r.blocks = slices.DeleteFunc(r.blocks, func(block uint32) bool {
				first := g.reachedBy[block].first
				return first != 0 && g.roots[first-1].weak != weak
			})
			for _, block := range r.blocks {
				if g.reachedBy[block].add(uint32(i + 1)) {
					level = append(level, step{block, uint32(i + 1)})
				}
			}
		}
	}
	for ; len(level) > 0; level, next = next, level[:0] {
		for _, from := range level {
			for _, block := range g.Edges(from.block) {
				if g.reachedBy[block].add(from.root) {
					next = append(next, step{block, from.root})
				}
			}
		}
	}
}

// detachUnreached cuts the edges from the blocks that are not reached so far to those that are:
// garbage holds nothing, and a leftover word holds nothing that a global does.
func (g *graph) detachUnreached() {
	for i, roots := range g.reachedBy {
		if roots.first != 0 {
			continue
		}
		edges := g.Edges(uint32(i))
		for j, target := range edges {
			if g.reachedBy[target].first != 0 {
				edges[j] = uint32(i)
			}
		}
	}
}

// spread visits the blocks, and goes on from each for which visit returns true.
func (g *graph) spread(blocks []uint32, visit func(uint32) bool) {
	var pending []uint32
	for {
		for _, block := range blocks {
			if visit(block) {
				pending = append(pending, block)
			}
		}
		if len(pending) == 0 {
			return
		}
		blocks, pending = g.Edges(pending[len(pending)-1]), pending[:len(pending)-1]
	}
}

// headsOfLost returns the fewest blocks from which all the unreached ones can be reached: the head
// of each lost structure, or one block of a lost cycle.
func (g *graph) headsOfLost() (heads []uint32) {
	const unseen, seen, claimed = 0, 1, 2
	state := make([]uint8, len(g.reachedBy))
	advance := func(from, to uint8) func(uint32) bool {
		return func(block uint32) bool {
			if g.reachedBy[block].first != 0 || state[block] != from {
				return false
			}
			state[block] = to
			return true
		}
	}
	see, claim := advance(unseen, seen), advance(seen, claimed)
	var starts []uint32
	for block := range uint32(len(g.reachedBy)) {
		if see(block) {
			starts = append(starts, block)
			g.spread(g.Edges(block), see)
		}
	}
	// No start is reached from an earlier one, so one that no later start reaches is a head.
	for _, block := range slices.Backward(starts) {
		if claim(block) {
			heads = append(heads, block)
			g.spread(g.Edges(block), claim)
		}
	}
	return heads
}

// sharedName names the root of the blocks that no single root holds.
func (g *graph) sharedName(set rootSet) string {
	first, second := strings.Trim(g.roots[set.first-1].name, "[]"), strings.Trim(g.roots[set.second-1].name, "[]")
	if set.more {
		return fmt.Sprintf("[shared by %s, %s and others]", first, second)
	}
	return fmt.Sprintf("[shared by %s and %s]", first, second)
}
