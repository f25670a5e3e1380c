package typegraph

import (
	"strings"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

// stringBytes is the size of libstdc++'s std::string, which clang's debug information only declares.
const stringBytes = 32

// nodes describes a container that gives each element a block. The offsets are fixed by the library's ABI.
type nodes struct {
	// base is the template that the container is made of, and argument the one of its own that is the element.
	base     string
	argument int
	// The link to the first node is at offset first in the field anchor.
	anchor string
	first  uint64
	// A node has links to others, and its element after a header.
	links  []uint64
	header uint64
	// buckets is the field that points to a hash table's array.
	buckets string
}

var (
	trees = []nodes{
		{"std::_Rb_tree", 1, "_M_header", 8, []uint64{16, 24}, 32, ""},
		{"std::__tree", 0, "__begin_node_", 8, []uint64{0, 8}, 25, ""},
	}
	hashTables = []nodes{
		{"std::_Hashtable", 1, "_M_before_begin", 0, []uint64{0}, 8, "_M_buckets"},
		{"std::__hash_table", 0, "__bucket_list_", 16, []uint64{0}, 16, "__bucket_list_"},
	}
	// nodeContainers has libstdc++'s way first, and then libc++'s.
	nodeContainers = map[string][]nodes{
		"std::map": trees, "std::multimap": trees, "std::set": trees, "std::multiset": trees,
		"std::unordered_map": hashTables, "std::unordered_multimap": hashTables,
		"std::unordered_set": hashTables, "std::unordered_multiset": hashTables,
		"std::list": {
			{"std::list", 0, "_M_node", 0, []uint64{0}, 16, ""},
			{"std::list", 0, "__end_", 8, []uint64{8}, 16, ""},
		},
		"std::forward_list": {
			{"std::forward_list", 0, "_M_head", 0, []uint64{0}, 8, ""},
			{"std::forward_list", 0, "__before_begin_", 0, []uint64{0}, 8, ""},
		},
	}
)

// fillCxx knows the types of libstdc++ and libc++ whose fields do not say what they hold.
// unique_ptr, atomic, array and tuple need no help.
func (ls *layouts) fillCxx(l *layout, t *datatype.Type) bool {
	template := templateOf(t.Name)
	for _, shape := range nodeContainers[template] {
		if ls.fillNodes(l, t, shape, strings.HasSuffix(template, "map")) {
			return true
		}
	}
	switch template {
	case "std::basic_string":
		return ls.fillString(l, t)
	case "std::vector":
		return ls.fillVector(l, t)
	case "std::deque":
		return ls.fillDeque(l, t)
	case "std::shared_ptr":
		return ls.fillShared(l, t)
	case "std::weak_ptr":
		// Its object may have been destroyed.
		l.slots = []slot{{offset: wordBytes, size: wordBytes, visit: visitUntyped}}
		return true
	case "std::optional":
		return ls.fillOptional(l, t)
	case "std::variant":
		return ls.fillVariant(l, t)
	case "__gnu_cxx::__aligned_buffer", "__gnu_cxx::__aligned_membuf":
		held := param(t, 0)
		if held != nil && held.Size <= t.Size {
			l.slots = ls.of(held).slots
		}
		return true
	}
	return false
}

func (ls *layouts) fillString(l *layout, t *datatype.Type) bool {
	data, ok := member(t, "_M_p")
	if !ok {
		// clang may only declare the struct that has the pointer.
		data, ok = member(t, "_M_dataplus")
	}
	if long, isLibcxx := member(t, "__l"); isLibcxx {
		data, ok = member(long.Type, "__data_")
		data.Offset += long.Offset
	}
	if t.Declared && strings.HasPrefix(t.Name, "std::__cxx11::") {
		l.size, ok = stringBytes, true
	}
	if ok {
		storage := &kind{name: l.name, evidence: byContainer, layout: &layout{size: 1}, repeats: true}
		l.slots = []slot{{offset: data.Offset, size: wordBytes, visit: func(g *Graph, addr uint64, field string) {
			if block, ok := g.blockAt(g.word(addr), 0); ok {
				g.claim(block, field, storage)
			}
		}}}
	}
	return ok
}

func (ls *layouts) fillVector(l *layout, t *datatype.Type) bool {
	begin, hasBegin := member(t, "_M_start", "__begin_")
	end, hasEnd := member(t, "_M_finish", "__end_")
	if !hasBegin || !hasEnd || begin.Type.Kind != datatype.Pointer {
		return false
	}
	ls.contain(l, ls.later(begin.Type.Target), func(storage *kind) visitor {
		return func(g *Graph, addr uint64, field string) {
			first := g.word(addr + begin.Offset)
			g.claimBuffer(first, (g.word(addr+end.Offset)-first)/max(storage.layout.size, 1), field, storage)
		}
	})
	return true
}

func (ls *layouts) fillNodes(l *layout, t *datatype.Type, shape nodes, isMap bool) bool {
	base, hasBase := part(t, shape.base)
	anchor, hasAnchor := member(t, shape.anchor)
	if !hasBase || !hasAnchor {
		return false
	}
	buckets, hasBuckets := member(t, shape.buckets)
	var offset uint64
	element := func() *layout {
		held := param(base.Type, shape.argument)
		if held == nil {
			return nil
		}
		if offset = alignUp(shape.header, held.Align); held.Declared {
			offset = alignUp(shape.header, wordBytes)
		}
		if isMap {
			return ls.entry(held)
		}
		return ls.of(held)
	}
	ls.contain(l, element, func(storage *kind) visitor {
		storage.offset, storage.repeats = offset, false
		array := &kind{name: l.name, evidence: byContainer}
		return func(g *Graph, addr uint64, field string) {
			if block, ok := g.blockAt(g.word(addr+buckets.Offset), 0); ok && hasBuckets && shape.buckets != "" {
				g.claim(block, field, array)
			}
			for pending := []uint64{g.word(addr + anchor.Offset + shape.first)}; len(pending) > 0 && g.step(); {
				node := pending[len(pending)-1]
				pending = pending[:len(pending)-1]
				// A list is a ring that goes through its anchor.
				block, ok := g.blockAt(node, offset+storage.layout.size)
				if !ok || node == addr+anchor.Offset || !g.claim(block, field, storage) {
					continue
				}
				for _, link := range shape.links {
					pending = append(pending, g.word(node+link))
				}
				g.scanElements(node+offset, 1, storage.layout)
			}
		}
	})
	return true
}

// chunks is the part of a deque that is in use: count elements, after skip of the chunk that the pointer at first leads to.
type chunks struct{ table, first, skip, count, perChunk uint64 }

func (ls *layouts) fillDeque(l *layout, t *datatype.Type) bool {
	var read func(g *Graph, addr, size uint64) chunks
	if table, ok := member(t, "_M_map"); ok {
		// The table and its size come before two iterators, each with an element, its chunk's ends and its place in the table.
		read = func(g *Graph, addr, size uint64) chunks {
			word := func(i uint64) uint64 { return g.word(addr + table.Offset + wordBytes*i) }
			c := chunks{table: word(0), first: word(5), skip: (word(2) - word(3)) / size, perChunk: (word(4) - word(3)) / size}
			c.count = (word(9)-word(5))/wordBytes*c.perChunk + (word(6)-word(7))/size - c.skip
			return c
		}
	} else if table, ok := member(t, "__map_"); ok {
		// The table's four pointers come before the first index and the count.
		read = func(g *Graph, addr, size uint64) chunks {
			word := func(i uint64) uint64 { return g.word(addr + table.Offset + wordBytes*i) }
			perChunk := max(4096/size, 16)
			return chunks{word(0), word(1) + word(4)/perChunk*wordBytes, word(4) % perChunk, word(5), perChunk}
		}
	} else {
		return false
	}
	ls.contain(l, ls.later(func() *datatype.Type { return param(t, 0) }), func(storage *kind) visitor {
		array, size := &kind{name: l.name, evidence: byContainer}, max(storage.layout.size, 1)
		return func(g *Graph, addr uint64, field string) {
			c := read(g, addr, size)
			table, ok := g.blockAt(c.table, 0)
			if !ok || c.skip >= c.perChunk || !g.claim(table, field, array) {
				return
			}
			for at := c.first; g.heap.Blocks[table].Contains(at) && g.step(); at, c.skip = at+wordBytes, 0 {
				chunk, count := g.word(at), min(c.count, c.perChunk-c.skip)
				if block, ok := g.blockAt(chunk, c.perChunk*size); ok && g.claim(block, field, storage) {
					g.scanElements(chunk+c.skip*size, count, storage.layout)
				}
				if c.count -= count; c.count == 0 {
					return
				}
			}
		}
	})
	return true
}

// fillShared handles the object, and the block of reference counts, which make_shared puts it in.
func (ls *layouts) fillShared(l *layout, t *datatype.Type) bool {
	object, ok := member(t, "_M_ptr", "__ptr_")
	if !ok || object.Type.Kind != datatype.Pointer {
		return false
	}
	target, counts := ls.later(object.Type.Target), &kind{name: l.name, evidence: byContainer}
	l.slots = []slot{{size: l.size, target: target, visit: func(g *Graph, addr uint64, field string) {
		pointer := g.word(addr + object.Offset)
		block, ok := g.blockAt(g.word(addr+object.Offset+wordBytes), 0)
		switch {
		case !ok:
		case !g.heap.Blocks[block].Contains(pointer):
			g.follow(pointer, field, target())
			g.claim(block, field, counts)
		case target() != nil && pointer-g.heap.Blocks[block].Start <= maxHeader && g.heap.Blocks[block].End-pointer < 2*target().size+maxHeader ||
			target() != nil && target().hasVtable:
			g.claimInside(pointer, field, target())
		default:
			// It points to a part of the object, whose block has a vtable that tells more.
			g.follow(g.heap.Blocks[block].Start, field, nil)
		}
	}}}
	return true
}

func (ls *layouts) fillOptional(l *layout, t *datatype.Type) bool {
	engaged, hasFlag := member(t, "_M_engaged", "__engaged_")
	value, hasValue := member(t, "_M_value", "__val_")
	if hasFlag && hasValue {
		l.embed(t, value, ls.of(value.Type).slots, []condition{{engaged.Offset, 1, []uint64{0}, true}})
	}
	return hasFlag && hasValue
}

// fillVariant goes through the nested unions, of which each has one alternative and the rest.
func (ls *layouts) fillVariant(l *layout, t *datatype.Type) bool {
	index, hasIndex := member(t, "_M_index", "__index")
	rest, ok := member(t, "_M_u", "__data")
	if !hasIndex || !ok {
		return false
	}
	for i := uint64(0); ok && len(rest.Type.Members) > 0; i++ {
		outer := rest
		ok = false
		for _, m := range outer.Type.Members {
			switch m.Offset += outer.Offset; m.Name {
			case "_M_first", "__head":
				l.embed(t, m, ls.of(m.Type).slots, []condition{{index.Offset, index.Type.Size, []uint64{i}, false}})
			case "_M_rest", "__tail":
				rest, ok = m, true
			}
		}
	}
	return true
}
