package typegraph

import "github.com/allocprof/allocprof/internal/analysis/retainers/memimage"

// maxErasedLayout is the size of the largest type in which leftovers are looked for.
const maxErasedLayout = 64 << 10

// eraseLeftovers zeroes the old pointers that are in a block from an earlier use of its memory, where
// its type has text, numbers, padding or spare room. They would make their targets look shared. It does
// so only for targets that a typed path from a variable leads to, so that none becomes unreachable.
func (g *Graph) eraseLeftovers() {
	for _, spare := range g.spare {
		if block, _ := g.heap.Find(spare.Start); !g.retyped[block] {
			g.erase(spare, nil, false)
		}
	}
	for block, label := range g.Of {
		k := g.Labels[label].kind
		if k == nil || k.layout == nil || k.evidence < byPointer || k.isIrregular || k.layout.size > maxErasedLayout || g.retyped[uint32(block)] {
			continue
		}
		l, part := k.layout, g.heap.Blocks[block]
		// In a packed struct, a pointer has no word of its own.
		if len(l.slots) > 0 && (l.size%wordBytes != 0 || l.size == 0 || k.offset%wordBytes != 0) {
			continue
		}
		part.Start += k.offset
		// What follows a flexible struct is its array.
		if l.isFlexible && !k.repeats {
			part.End = min(part.End, part.Start+l.size)
		}
		g.erase(part, l.coveredWords(), k.repeats)
	}
}

// erase spares the covered words from the start of part on, once or repeated.
func (g *Graph) erase(part memimage.Range, covered []bool, repeats bool) {
	for start, words := range g.heap.Image.Pieces(part) {
		first := int((start - part.Start) / wordBytes)
		for i, word := range words {
			if word < maxSentinel {
				continue
			}
			at := first + i
			if repeats && len(covered) > 0 {
				at %= len(covered)
			}
			if at < len(covered) && covered[at] {
				continue
			}
			if target, ok := g.heap.Find(word); ok && g.Of[target] != 0 {
				words[i] = 0
			}
		}
	}
}

func (l *layout) coveredWords() []bool {
	if l.covered == nil && len(l.slots) > 0 {
		l.covered = make([]bool, l.size/wordBytes)
		for _, s := range l.slots {
			for at := s.offset &^ (wordBytes - 1); at < l.size && (at <= s.offset || at-s.offset < s.size); at += wordBytes {
				l.covered[at/wordBytes] = true
			}
		}
	}
	return l.covered
}
