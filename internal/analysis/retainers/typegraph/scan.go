package typegraph

import "github.com/allocprof/allocprof/internal/analysis/retainers/memimage"

const (
	wordBytes = 8
	// minBlock is what glibc's malloc gives for the smallest request.
	minBlock = 24
	// maxHeader is how far into a block a pointer may point and still be its owner, as with a length before a string.
	maxHeader = 32
	// minPlainElements is how many structs without pointers make a block an array, and not a larger struct.
	minPlainElements = 8
	maxSpare         = 1 << 20
	// maxSentinel bounds the small numbers, and their negatives, that programs keep in pointers.
	maxSentinel = 4096
)

func (g *Graph) word(addr uint64) uint64 { return g.heap.Image.Word(addr) }

// number reads an integer of up to 8 bytes that is aligned to its size.
func (g *Graph) number(addr, size uint64) uint64 {
	return lowBytes(g.word(addr)>>(8*(addr%wordBytes)), size)
}

func lowBytes(value, size uint64) uint64 {
	if size >= wordBytes {
		return value
	}
	return value & (1<<(8*size) - 1)
}

// blockAt returns the block that starts at addr, if it has room for size bytes.
func (g *Graph) blockAt(addr, size uint64) (uint32, bool) {
	block, ok := g.heap.Find(addr)
	return block, ok && g.heap.Blocks[block].Start == addr && g.heap.Blocks[block].Len() >= size
}

// enter has the objects of a block that was just claimed scanned, now or later.
func (g *Graph) enter(addr, count uint64, k *kind, block uint32) {
	if k.layout == nil || len(k.layout.slots) == 0 {
		return
	}
	next := objects{addr, count, k.layout, 0}
	if !k.repeats {
		next.label = g.Of[block]
	}
	// A list is taken whole at once, or its head and its tail would each name a half.
	if len(g.queue) < maxQueue && !k.layout.isLinked() {
		g.queue = append(g.queue, next)
	} else {
		g.scanObjects(next)
	}
}

// scanElements scans what a container holds.
func (g *Graph) scanElements(addr, count uint64, l *layout) {
	if len(l.slots) > 0 {
		g.scanObjects(objects{addr, count, l, 0})
	}
}

func (g *Graph) scanObjects(o objects) {
	if g.nesting >= maxNesting {
		g.queue = append(g.queue, o)
		return
	}
	outer, base := g.current, len(g.linked)
	g.nesting, g.current = g.nesting+1, o.label
	g.scan(o.addr, o.count, o.layout, "")
	for len(g.linked) > base {
		var room [linkedBatch]uint64
		rest := max(base, len(g.linked)-linkedBatch)
		nodes := room[:copy(room[:], g.linked[rest:])]
		g.linked = g.linked[:rest]
		if len(nodes) == linkedBatch {
			g.prefetch(nodes, o.layout)
		}
		for _, addr := range nodes {
			g.scan(addr, 1, o.layout, "")
		}
	}
	g.nesting, g.current = g.nesting-1, outer
}

// scan visits the slots of count objects. field stands for a slot that has no name of its own.
func (g *Graph) scan(addr, count uint64, l *layout, field string) {
	if count == 1 {
		for i := range l.slots {
			if s := &l.slots[i]; g.step() && g.isPresent(addr, s) {
				s.visit(g, addr+s.offset, s.fieldOr(field))
			}
		}
		return
	}
	if l.size == 0 {
		return
	}
	// Only where pages are in use: an array may be huge and mostly untouched.
	next := addr
	for start, words := range g.heap.Image.Pieces(memimage.Range{Start: addr, End: addr + count*l.size}) {
		end := start + wordBytes*uint64(len(words))
		for next = max(next, start-(start-addr)%l.size); next < end && g.step(); next += l.size {
			g.scan(next, 1, l, field)
		}
	}
}

func (g *Graph) isPresent(addr uint64, s *slot) bool {
	for _, c := range s.when {
		if !c.holds(g.number(addr+c.offset, c.size)) {
			return false
		}
	}
	return true
}

// follow makes the claim of a pointer to target, which is nil for void.
func (g *Graph) follow(pointer uint64, field string, target *layout) {
	block, ok := g.heap.Find(pointer)
	if !ok {
		return
	}
	extent := g.heap.Blocks[block]
	// A pointer to a second base class points inside its object, whose vtable tells the rest.
	if pointer != extent.Start && (target == nil || !target.hasVtable) {
		if pointer-extent.Start <= maxHeader && (target == nil || !target.isStruct) {
			g.claimField(block, field)
		}
		return
	}
	// The nodes of a list or a tree are all named after the field that leads to the first.
	if current := &g.Labels[g.current]; current.kind != nil && current.kind.layout == target && current.kind.offset == 0 && target.isLinked() && pointer == extent.Start {
		if k, _ := g.kindOf(extent, target, false); k != nil && k.layout == target {
			if g.claimAs(block, labelKey{current.Field, k, current.orphan}) {
				g.linked = append(g.linked, pointer)
			}
			return
		}
	}
	if k, count := g.kindOf(extent, target, true); k == nil {
		g.claimField(block, field)
	} else if g.claim(block, field, k) {
		g.enter(extent.Start, count, k, block)
	}
}

func (g *Graph) claimField(block uint32, field string) {
	if field != "" {
		g.claim(block, field, &g.untyped[byField])
	}
}

// kindOf says what a block is that a pointer to target points at the start of, and how many of those it has.
func (g *Graph) kindOf(block memimage.Range, target *layout, mayRepeat bool) (*kind, uint64) {
	if target == nil || target.hasVtable || target.size == 0 {
		if class := g.classIn(block, block.Start); class != nil {
			return class, 1
		}
	}
	switch size := block.Len(); {
	case target == nil || size < target.size || target.hasVtable:
		return nil, 0
	case target.size == 0:
		return &target.opaque, 0
	case !target.isStruct:
		return &target.array, size / target.size
	case size < 2*target.size || size <= minBlock || target.isFlexible:
		return &target.single, 1
	}
	// C does not say whether this is an array, or a larger struct that starts with the target.
	count := g.countElements(block, target, mayRepeat)
	switch {
	case count > 1:
		return &target.array, count
	case count == 1 && target.isLinked() && target.size > maxHeader:
		// It is more than links, so a node with its data after it.
		return &target.single, 1
	case count == 1:
		return &target.header, 1
	}
	return nil, 0
}

// countElements returns how many elements the block starts with that look like l: 1 unless they fill half
// of it, and unless there are many or another has a pointer in use.
func (g *Graph) countElements(block memimage.Range, l *layout, mayRepeat bool) uint64 {
	room := block.Len() / l.size
	if !mayRepeat {
		room = 1
	}
	count, used := room, false
	for addr, value := range g.heap.Image.Words(memimage.Range{Start: block.Start, End: block.Start + room*l.size}) {
		index := (addr - block.Start) / l.size
		if !g.step() || l.hasPointerAt((addr-block.Start)%l.size) && value+maxSentinel > 2*maxSentinel {
			if g.err != nil || g.heap.Image.MappingAt(value) == nil {
				count = index
				break
			}
			used = used || index > 0
		}
	}
	// A struct that links to its like is usually embedded in a larger one, which zeros would not give away.
	if enough := count >= minPlainElements && !l.isLinked(); 2*count < room || !used && !enough {
		return min(count, 1)
	}
	return count
}

// classIn returns the class of the object at addr, if that starts with a vtable and fits its block.
func (g *Graph) classIn(block memimage.Range, addr uint64) *kind {
	vtable := g.word(addr)
	if vtable == 0 || vtable%wordBytes != 0 || block.End-addr < wordBytes {
		return nil
	}
	name, t := g.heap.Class(vtable)
	if name == "" {
		return nil
	}
	class := g.classes[vtable]
	if class == nil {
		class = &kind{name: shorten(name), evidence: byVtable}
		if t != nil {
			class.layout = g.layouts.of(t)
			class.name = class.layout.name
		}
		g.classes[vtable] = class
	}
	if class.layout != nil && class.layout.size > block.End-addr {
		return nil
	}
	return class
}

// claimInside takes a block for the object of layout l at addr, which follows a header such as a reference count.
func (g *Graph) claimInside(addr uint64, field string, l *layout) {
	block, ok := g.heap.Find(addr)
	if !ok || l == nil {
		return
	}
	extent := g.heap.Blocks[block]
	k := &l.single
	if l.hasVtable {
		if class := g.classIn(extent, addr); class != nil {
			k = class
		}
	}
	k = g.layouts.inside(k, addr-extent.Start)
	if l.size <= extent.End-addr && g.claim(block, field, k) {
		g.enter(addr, 1, k, block)
	}
}

// claimBuffer takes the block at addr for a container's, and scans the elements that are in use.
func (g *Graph) claimBuffer(addr, count uint64, field string, k *kind) {
	block, ok := g.blockAt(addr, 0)
	if !ok || k.layout.size == 0 || count > g.heap.Blocks[block].Len()/k.layout.size {
		return
	}
	if !g.claim(block, field, k) {
		return
	}
	spare := memimage.Range{Start: addr + count*k.layout.size, End: g.heap.Blocks[block].End}
	if k.evidence == byContainer && len(k.layout.slots) > 0 && spare.Len() > minBlock && len(g.spare) < maxSpare {
		g.spare = append(g.spare, spare)
	}
	g.enter(addr, count, k, block)
}
