package typegraph

import "runtime"

const (
	// linkedBatch is how many nodes of a linked structure wait for memory together.
	linkedBatch = 64
	// prefetchedSlots is how many of a node's pointers are looked at.
	prefetchedSlots = 4
)

// prefetch reads ahead what a scan of the nodes will. These reads overlap, as none depends on
// another; the scan's own would miss the cache one after the other.
func (g *Graph) prefetch(nodes []uint64, l *layout) {
	g.ahead = g.ahead[:0]
	for _, slot := range l.slots[:min(len(l.slots), prefetchedSlots)] {
		for _, node := range nodes {
			g.ahead = append(g.ahead, g.word(node+slot.offset))
		}
	}
	var sum uint64
	for _, block := range g.heap.Near(g.ahead) {
		sum += g.heap.Blocks[block].End + uint64(g.Of[block])
	}
	runtime.KeepAlive(sum)
}
