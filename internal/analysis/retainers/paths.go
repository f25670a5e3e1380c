package retainers

import (
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/holder"
)

const (
	// The largest group of each shared root gets paths, and any other with this share of the heap.
	minPathShare = 0.05
	maxPaths     = 5
	// A longer path loses its middle.
	maxSteps = 8
	// The searches for all rows together follow each reference about this often.
	searchPasses = 3
)

// addPaths fills in the Paths of the large shared groups, given the blocks that each is entered by.
// It returns how many searches were cut short.
func addPaths(g *graph, names *blockNames, top *Group, entries map[*Group][]uint32) (cut int) {
	var finder *pathFinder
	lines := holder.Lines(top.Holds)
	for i, line := range lines {
		blocks := entries[line.Group]
		if len(blocks) == 0 || lines[i-1].Depth > 0 && line.Group.Retained.Bytes < minPathShare*top.Retained.Bytes {
			continue
		}
		if finder == nil {
			finder = newPathFinder(g, names)
		}
		line.Group.Paths = finder.paths(blocks)
		if finder.budget <= 0 {
			cut++
		}
	}
	return cut
}

// pathFinder finds how each root reaches a shared group, by a breadth-first search backwards from its blocks.
type pathFinder struct {
	graph *graph
	names *blockNames
	// The nodes that point to node n are sources[starts[n]:starts[n+1]].
	starts, sources []uint32
	// toward has, for each node that a search has seen, the next one on its way plus one.
	toward []uint32
	budget int
}

func newPathFinder(g *graph, names *blockNames) *pathFinder {
	nodes := g.top
	f := &pathFinder{graph: g, names: names, starts: make([]uint32, nodes+2), toward: make([]uint32, nodes)}
	for node := range nodes {
		for _, target := range g.Edges(node) {
			f.starts[target+2]++
		}
	}
	for i := range nodes + 1 {
		f.starts[i+1] += f.starts[i]
	}
	f.sources = make([]uint32, f.starts[nodes+1])
	for node := range nodes {
		for _, target := range g.Edges(node) {
			f.sources[f.starts[target+1]] = node
			f.starts[target+1]++
		}
	}
	f.budget = searchPasses*len(f.sources) + checkEvery
	return f
}

// paths returns the shortest path from each root to any of the blocks, the shortest first.
func (f *pathFinder) paths(blocks []uint32) (paths []string) {
	wanted, firstRoot := 2, uint32(len(f.graph.reachedBy))
	if f.graph.reachedBy[blocks[0]].more {
		wanted = maxPaths
	}
	seen := slices.Clone(blocks)
	for _, block := range blocks {
		f.toward[block] = block + 1
	}
	for i := 0; i < len(seen) && len(paths) < wanted && f.budget > 0; i++ {
		node := seen[i]
		if node >= firstRoot {
			paths = append(paths, f.describe(&f.graph.roots[node-firstRoot], f.toward[node]-1))
		}
		for _, source := range f.sources[f.starts[node]:f.starts[node+1]] {
			if f.budget--; f.toward[source] == 0 {
				f.toward[source], seen = node+1, append(seen, source)
			}
		}
	}
	for _, node := range seen {
		f.toward[node] = 0
	}
	return paths
}

// describe words the way from a root over its block, with each run of one kind of block as one step.
func (f *pathFinder) describe(from *root, block uint32) string {
	var field string
	if i := slices.Index(from.blocks, block); i < len(from.addrs) {
		field = f.names.types.FieldOfVariable(from.addrs[i])
	}
	steps := []string{from.name}
	for isLast := false; !isLast; {
		kind, run := f.names.of(block).kind, 1
		next := f.toward[block] - 1
		for ; next != block && f.names.of(next).kind == kind; next = f.toward[block] - 1 {
			block, run = next, run+1
		}
		if steps = append(steps, holder.Name(field, kind)); run > 1 {
			steps[len(steps)-1] += " ×" + human.Count(float64(run))
		}
		if offset, ok := f.graph.offsetOf(block, next, ^uint64(0)); ok {
			field = f.names.label(block).FieldAt(offset)
		} else {
			field = ""
		}
		block, isLast = next, next == block
	}
	if more := len(steps) - maxSteps; more > 1 {
		steps = slices.Replace(steps, maxSteps/2, maxSteps/2+more, fmt.Sprintf("(%s more)", human.Count(float64(more))))
	}
	return strings.Join(steps, " → ")
}
