package typegraph

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/binary/datatype"
)

// countsBytes is the size of the two counts that Rc and Arc put before their value.
const countsBytes = 16

// fillRust knows the types of Rust's standard library whose fields do not say what they hold.
// Box, Rc, Arc, Option, the cells, the locks and LinkedList need no help.
func (ls *layouts) fillRust(l *layout, t *datatype.Type) bool {
	switch templateOf(t.Name) {
	case "alloc::vec::Vec", "alloc::string::String":
		return ls.fillVec(l, t)
	case "alloc::collections::vec_deque::VecDeque":
		return ls.fillVecDeque(l, t)
	case "std::collections::hash::map::HashMap", "hashbrown::map::HashMap":
		return ls.fillHashTable(l, t, true)
	case "std::collections::hash::set::HashSet", "hashbrown::set::HashSet", "hashbrown::table::HashTable", "hashbrown::raw::RawTable":
		return ls.fillHashTable(l, t, false)
	case "alloc::collections::btree::map::BTreeMap", "alloc::collections::btree::set::BTreeSet":
		return ls.fillBTree(l, t)
	case "alloc::sync::Weak", "alloc::rc::Weak":
		// Its value may have been dropped.
		l.slots = []slot{{size: wordBytes, visit: visitUntyped}}
		return true
	}
	return ls.fillWidePointer(l, t)
}

func isPointer(m datatype.Member) bool { return m.Type.Kind == datatype.Pointer }

// vecElement is a Vec's or a VecDeque's, whose own pointer is to bytes in later versions.
func (ls *layouts) vecElement(t *datatype.Type) func() *layout {
	if vec, ok := part(t, "alloc::vec::Vec"); ok {
		t = vec.Type
	}
	return ls.later(func() *datatype.Type { return param(t, 0) })
}

func (ls *layouts) fillVec(l *layout, t *datatype.Type) bool {
	data, hasData := search(t, isPointer)
	length, hasLength := member(t, "len")
	if !hasData || !hasLength {
		return false
	}
	ls.contain(l, ls.vecElement(t), func(storage *kind) visitor {
		return func(g *Graph, addr uint64, field string) {
			g.claimBuffer(g.word(addr+data.Offset), g.word(addr+length.Offset), field, storage)
		}
	})
	return true
}

func (ls *layouts) fillVecDeque(l *layout, t *datatype.Type) bool {
	data, hasData := search(t, isPointer)
	capacity, hasCapacity := member(t, "cap")
	head, hasHead := member(t, "head")
	// Older versions have the ring go from tail to head, and later ones count len from head.
	other, hasOther := member(t, "len", "tail")
	if !hasData || !hasCapacity || !hasHead || !hasOther {
		return false
	}
	ls.contain(l, ls.vecElement(t), func(storage *kind) visitor {
		size := max(storage.layout.size, 1)
		return func(g *Graph, addr uint64, field string) {
			ring, room := g.word(addr+data.Offset), g.word(addr+capacity.Offset)
			block, ok := g.blockAt(ring, 0)
			if !ok || room == 0 || room > g.heap.Blocks[block].Len()/size {
				return
			}
			first, count := g.word(addr+head.Offset), g.word(addr+other.Offset)
			if other.Name == "tail" {
				first, count = count, (first+room-count)%room
			}
			if first < room && count <= room && g.claim(block, field, storage) {
				beforeWrap := min(count, room-first)
				g.scanElements(ring+first*size, beforeWrap, storage.layout)
				g.scanElements(ring, count-beforeWrap, storage.layout)
			}
		}
	})
	return true
}

// fillHashTable knows hashbrown's: a control byte for each bucket, and the buckets backwards before those.
func (ls *layouts) fillHashTable(l *layout, t *datatype.Type, isMap bool) bool {
	const vacant = 0x80
	table, ok := part(t, "hashbrown::raw::RawTable")
	if !ok {
		return false
	}
	control, hasControl := member(table.Type, "ctrl")
	mask, hasMask := member(table.Type, "bucket_mask")
	if !hasControl || !hasMask {
		return false
	}
	element := ls.later(func() *datatype.Type { return param(table.Type, 0) })
	if isMap {
		element = func() *layout { return ls.entry(param(table.Type, 0)) }
	}
	ls.contain(l, element, func(storage *kind) visitor {
		size := storage.layout.size
		storage.isIrregular = true
		return func(g *Graph, addr uint64, field string) {
			bytes, buckets := g.word(addr+table.Offset+control.Offset), g.word(addr+table.Offset+mask.Offset)+1
			block, ok := g.heap.Find(bytes)
			if !ok {
				return
			}
			if extent := g.heap.Blocks[block]; buckets > extent.End-bytes || size > 0 && buckets > (bytes-extent.Start)/size || !g.claim(block, field, storage) {
				return
			}
			for i := uint64(0); i < buckets && len(storage.layout.slots) > 0 && g.step(); i++ {
				if g.number(bytes+i, 1)&vacant == 0 {
					g.scanElements(bytes-(i+1)*size, 1, storage.layout)
				}
			}
		}
	})
	return true
}

// fillBTree knows that a node above the leaves is a leaf with its edges after it.
func (ls *layouts) fillBTree(l *layout, t *datatype.Type) bool {
	const maxHeight = 32
	root, hasRoot := member(t, "node")
	height, hasHeight := member(t, "height")
	if !hasRoot || !hasHeight {
		return false
	}
	pointer, ok := search(root.Type, isPointer)
	if !ok {
		return false
	}
	var length datatype.Member
	var keysAndValues []slot
	// Only the first len keys and values are in use, so the node's own layout has no slots.
	node := func() *layout {
		leaf := pointer.Type.Target()
		if leaf == nil {
			return nil
		}
		for _, m := range leaf.Members {
			if m.Name == "len" {
				length = m
			} else if name := map[string]string{"keys": "key", "vals": "value"}[m.Name]; name != "" && m.Type.Kind == datatype.Array {
				keysAndValues = append(keysAndValues, slot{offset: m.Offset, size: m.Type.Count, element: named(ls.of(m.Type.Element), name)})
			}
		}
		if length.Type == nil {
			return nil
		}
		return &layout{size: leaf.Size}
	}
	ls.contain(l, node, func(storage *kind) visitor {
		storage.isIrregular = true
		var visitNode func(g *Graph, addr, height uint64, field string)
		visitNode = func(g *Graph, addr, height uint64, field string) {
			block, ok := g.blockAt(addr, storage.layout.size)
			count := g.number(addr+length.Offset, length.Type.Size)
			if !ok || height > maxHeight || slices.ContainsFunc(keysAndValues, func(s slot) bool { return count > s.size }) || !g.claim(block, field, storage) {
				return
			}
			for _, array := range keysAndValues {
				g.scanElements(addr+array.offset, count, array.element)
			}
			for i := uint64(0); height > 0 && i <= count && g.step(); i++ {
				visitNode(g, g.word(addr+storage.layout.size+wordBytes*i), height-1, field)
			}
		}
		return func(g *Graph, addr uint64, field string) {
			visitNode(g, g.word(addr+root.Offset), g.word(addr+height.Offset), field)
		}
	})
	return true
}

// fillWidePointer handles a pointer with a length, as in Box<[T]> and Arc<str>, or with a vtable, as in Box<dyn Trait>.
func (ls *layouts) fillWidePointer(l *layout, t *datatype.Type) bool {
	if len(t.Members) != 2 || !isPointer(t.Members[0]) {
		return false
	}
	data, extra := t.Members[0], t.Members[1]
	isSlice := data.Name == "data_ptr" && extra.Name == "length"
	if !isSlice && (data.Name != "pointer" || extra.Name != "vtable") {
		return false
	}
	target := data.Type.Target()
	isCounted := target != nil && slices.Contains(countedBlocks, bareName(target.Name))
	held := ls.later(data.Type.Target)
	// A borrowed slice may be of a Vec, which knows better.
	slice := once(func() *kind {
		return &kind{name: held().name + "[]", evidence: byPointer, layout: held(), repeats: true}
	})
	l.slots = []slot{{size: l.size, visit: func(g *Graph, addr uint64, field string) {
		pointer, metadata := g.word(addr+data.Offset), g.word(addr+extra.Offset)
		block, ok := g.blockAt(pointer, 0)
		if !ok || held() == nil {
			return
		}
		var concrete *datatype.Type
		if !isSlice {
			concrete = g.heap.Implementor(metadata)
		}
		switch {
		case isSlice && isCounted:
			g.claim(block, field, &held().opaque)
		case isSlice:
			g.claimBuffer(pointer, metadata, field, slice())
		case concrete == nil:
			g.claimField(block, field)
		case isCounted:
			g.claimInside(pointer+alignUp(countsBytes, concrete.Align), field, ls.of(concrete))
		default:
			g.follow(pointer, field, ls.of(concrete))
		}
	}}}
	return true
}

// AddTraitObjects also starts from each Box, Rc or Arc of a dyn Trait on these stacks, or in a block
// without a type. Rust keeps a vtable beside the pointer, where C++ keeps it in the object.
func (g *Graph) AddTraitObjects(stacks []memimage.Range) {
	g.stacks = append([]memimage.Range{}, stacks...)
}

func (g *Graph) seekTraitObjects() {
	if g.stacks == nil {
		return
	}
	seek := func(part memimage.Range) {
		for addr, vtable := range g.heap.Image.Words(memimage.Range{Start: part.Start + wordBytes, End: part.End}) {
			if t := g.heap.Implementor(vtable); t != nil && g.step() {
				g.claimTraitObject(g.word(addr-wordBytes), t)
				g.drain()
			}
		}
	}
	for _, stack := range g.stacks {
		seek(stack)
	}
	for block := 0; block < len(g.Of) && g.step(); block++ {
		if g.Labels[g.Of[block]].Type == "" {
			seek(g.heap.Blocks[block])
		}
	}
}

// claimTraitObject tells a Box from a counted pointer by the block's size. The pair may be a
// leftover, so it takes only a block that has no type yet, and that fits closely.
func (g *Graph) claimTraitObject(pointer uint64, t *datatype.Type) {
	const maxCount = 1 << 32
	block, ok := g.blockAt(pointer, t.Size)
	if !ok || t.Size == 0 || g.Labels[g.Of[block]].Type != "" {
		return
	}
	header, spare := alignUp(countsBytes, t.Align), g.heap.Blocks[block].Len()-t.Size
	rounding := max(t.Size/4, minBlock-wordBytes)
	switch strong, weak := g.word(pointer), g.word(pointer+wordBytes); {
	case spare >= header && spare-header <= rounding && strong-1 < maxCount && weak-1 < maxCount:
		g.claimInside(pointer+header, "", g.layouts.of(t))
	case spare <= rounding:
		g.follow(pointer, "", g.layouts.of(t))
	}
}
