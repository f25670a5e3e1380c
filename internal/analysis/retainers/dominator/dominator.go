// Package dominator finds the dominator tree of a graph with tens of millions of nodes.
//
// Node d dominates node n if every path from the root to n passes through d. The algorithm is
// Lengauer and Tarjan's with path compression, O(m log n) on any graph. It uses no recursion.
package dominator

import (
	"runtime"

	"github.com/allocprof/allocprof/internal/analysis/retainers/large"
)

// Graph is a directed graph that is built one node at a time, in the order of their numbers.
type Graph struct {
	ends    []uint32
	targets []uint32
}

// NewGraph returns an empty graph with room for so many nodes and edges.
func NewGraph(nodes, edges int) *Graph {
	return &Graph{ends: large.Make[uint32](1, nodes+1), targets: large.Make[uint32](0, edges)}
}

// AddNode adds a node with edges to targets, which may be yet to come, and returns its number.
func (g *Graph) AddNode(targets []uint32) uint32 {
	g.targets = append(g.targets, targets...)
	g.ends = append(g.ends, uint32(len(g.targets)))
	return uint32(g.Len() - 1)
}

// FirstEdge counts the edges of the nodes before this one.
func (g *Graph) FirstEdge(node uint32) uint32 { return g.ends[node] }

// Len is the number of nodes.
func (g *Graph) Len() int { return len(g.ends) - 1 }

// Edges returns the targets of a node's edges. They may be changed in place.
func (g *Graph) Edges(node uint32) []uint32 { return g.targets[g.ends[node]:g.ends[node+1]] }

// Tree is a dominator tree of the nodes that the root reaches.
type Tree struct {
	// Nodes starts with the root, and has each node after its dominators.
	Nodes []uint32
	// Dominator holds, for each index into Nodes but 0, the index of the nearest dominator.
	Dominator []uint32
}

// Find returns the dominator tree of g from root.
func Find(g *Graph, root uint32) Tree {
	s := depthFirst(g, root)
	f, semi := forest{links: large.Make[link](len(s.nodes), len(s.nodes))}, s.semi
	// Until its dominator is known, a node's entry links it into the bucket of its semidominator,
	// which starts at that one's entry in bucket.
	dominator, bucket := numbers(len(s.nodes)), numbers(len(s.nodes))
	for w := uint32(len(s.nodes)) - 1; w > 0; w-- {
		if w%lookahead == 0 {
			f.prefetch(s, w-lookahead, w)
		}
		f.linkedFrom = w + 1
		for i := s.lastInto[w]; i != 0; i = s.backward[i].previous {
			semi[w] = min(semi[w], f.eval(s.backward[i].source).semi)
		}
		dominator[w], bucket[semi[w]] = bucket[semi[w]], w
		up := s.parent[w]
		f.linkedFrom, f.links[w] = w, link{ancestor: up, best: w, semi: semi[w]}
		for v := bucket[up]; v != 0; {
			next, least := dominator[v], f.eval(v)
			if dominator[v] = least.best; least.semi >= up {
				dominator[v] = up
			}
			v = next
		}
		bucket[up] = 0
	}
	for w := 1; w < len(s.nodes); w++ {
		if dominator[w] != semi[w] {
			dominator[w] = dominator[dominator[w]]
		}
	}
	return Tree{s.nodes, dominator}
}

func numbers(count int) []uint32 { return large.Make[uint32](count, count) }

// search has the nodes in preorder, and all else by that number.
type search struct {
	nodes, parent []uint32
	// semi starts as the earliest source of an edge into the node.
	semi []uint32
	// Only the edges from later nodes are kept, in a list for each target that starts at lastInto.
	lastInto []uint32
	backward []backwardEdge
}

type backwardEdge struct{ source, previous uint32 }

func depthFirst(g *Graph, root uint32) *search {
	s := &search{
		nodes: numbers(g.Len())[:1], parent: numbers(g.Len())[:1], semi: numbers(g.Len())[:1], lastInto: numbers(g.Len()),
		backward: large.Make[backwardEdge](1, len(g.targets)+1),
	}
	s.nodes[0] = root
	// number has 0 for the root and for a node that is yet to be seen.
	number, followed := numbers(g.Len()), numbers(g.Len())
	for at := uint32(0); ; {
		edges := g.Edges(s.nodes[at])
		if int(followed[at]) == len(edges) {
			if at == 0 {
				return s
			}
			at = s.parent[at]
			continue
		}
		target := edges[followed[at]]
		followed[at]++
		switch w := number[target]; {
		case target == root:
		case w == 0:
			number[target] = uint32(len(s.nodes))
			s.nodes, s.parent, s.semi = append(s.nodes, target), append(s.parent, at), append(s.semi, at)
			at = number[target]
		case w > at:
			s.semi[w] = min(s.semi[w], at)
		case w < at:
			s.backward = append(s.backward, backwardEdge{at, s.lastInto[w]})
			s.lastInto[w] = uint32(len(s.backward) - 1)
		}
	}
}

// forest holds the nodes from linkedFrom on, each linked to an ancestor in the depth-first tree.
type forest struct {
	links      []link
	linkedFrom uint32
	path       []uint32
}

// link has the node with the least semidominator on the path up to ancestor, and that semidominator.
type link struct{ ancestor, best, semi uint32 }

// lookahead is how many nodes wait for memory together.
const lookahead = 128

// prefetch reads ahead the first links that eval will follow for those nodes. The reads of one step
// overlap, where eval's own would miss the cache one after the other.
func (f *forest) prefetch(s *search, from, to uint32) {
	const steps = 3
	var room [lookahead]uint32
	nodes := room[:0]
	for _, edge := range s.lastInto[from:to] {
		if edge != 0 {
			nodes = append(nodes, s.backward[edge].source)
		}
	}
	for range steps {
		for i, v := range nodes {
			nodes[i] = f.links[v].ancestor
		}
	}
	runtime.KeepAlive(nodes)
}

// eval shortens the path up from a linked node to one link, and returns that.
func (f *forest) eval(v uint32) link {
	f.path = f.path[:0]
	for ; f.links[v].ancestor >= f.linkedFrom; v = f.links[v].ancestor {
		f.path = append(f.path, v)
	}
	above := f.links[v]
	for i := len(f.path) - 1; i >= 0; i-- {
		own := &f.links[f.path[i]]
		if own.semi <= above.semi {
			above.best, above.semi = own.best, own.semi
		}
		*own = above
	}
	return above
}
