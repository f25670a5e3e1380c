package dominator

import (
	"math"
	"math/rand/v2"
	"testing"
)

func reachedWithout(g *Graph, removed uint32) []bool {
	reached := make([]bool, g.Len())
	var visit func(uint32)
	visit = func(node uint32) {
		if node != removed && !reached[node] {
			reached[node] = true
			for _, target := range g.Edges(node) {
				visit(target)
			}
		}
	}
	visit(0)
	return reached
}

func TestAgreesWithTheDefinition(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 3000 {
		count, g := 1+random.IntN(30), NewGraph(0, 0)
		for range count {
			var targets []uint32
			for range random.IntN(2 + round%4) {
				targets = append(targets, uint32(random.IntN(count)))
			}
			g.AddNode(targets)
		}
		tree := Find(g, 0)
		above := map[[2]uint32]bool{}
		for i, node := range tree.Nodes {
			for at := uint32(i); ; at = tree.Dominator[at] {
				if above[[2]uint32{tree.Nodes[at], node}] = true; at == 0 {
					break
				}
			}
		}
		reached := reachedWithout(g, math.MaxUint32)
		for d := range uint32(count) {
			for n, still := range reachedWithout(g, d) {
				if want := reached[n] && !still; above[[2]uint32{d, uint32(n)}] != want {
					t.Fatalf("round %d: %d dominates %d is %v, want %v", round, d, n, !want, want)
				}
			}
		}
	}
}

// A long list whose items a table holds too makes simpler algorithms quadratic, or overflows their stack.
func TestLongListWithSharedItems(t *testing.T) {
	const length = 1 << 20
	g := NewGraph(0, 0)
	targets := []uint32{1}
	for i := range uint32(length) {
		targets = append(targets, 1+length+i)
	}
	g.AddNode(targets)
	for i := range uint32(length) {
		g.AddNode([]uint32{min(i+2, length), 1 + length + i})
	}
	for range length {
		g.AddNode(nil)
	}
	tree := Find(g, 0)
	if len(tree.Nodes) != 2*length+1 {
		t.Fatalf("%d nodes were reached, want %d", len(tree.Nodes), 2*length+1)
	}
	for i, node := range tree.Nodes[1:] {
		want := node - 1
		if node > length {
			want = 0
		}
		if got := tree.Nodes[tree.Dominator[i+1]]; got != want {
			t.Fatalf("dominator of %d is %d, want %d", node, got, want)
		}
	}
}
