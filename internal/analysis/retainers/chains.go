package retainers

const (
	mixedChain = "linked blocks of mixed sizes"
	// chainLength is how many links at one offset make a list, and not a coincidence.
	chainLength = 8
	// maxLinkOffset is how far into a node its link is looked for.
	maxLinkOffset = 128
)

// inMixedChain reports whether block is a node of a list whose nodes differ in size, as those
// with a string at their end do. By size class, such a list would fall into countless groups.
// holder is the block before it, and continues says that that one is such a node.
func (gr *grouper) inMixedChain(holder, block uint32, continues bool) bool {
	offset, ok := gr.graph.offsetOf(holder, block, maxLinkOffset)
	if !ok {
		return false
	}
	mixed := continues
	for range chainLength {
		next, ok := gr.graph.linkAt(block, offset)
		if !ok || next == holder || !gr.names.of(next).isSizeClass {
			return false
		}
		mixed = mixed || gr.names.of(next).kind != gr.names.of(block).kind
		holder, block = block, next
	}
	return mixed
}
