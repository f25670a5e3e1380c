package typegraph

import (
	"cmp"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

// member finds a field by name, in t or in what t is made of, and gives its offset in t.
func member(t *datatype.Type, names ...string) (datatype.Member, bool) {
	return search(t, func(m datatype.Member) bool { return slices.Contains(names, m.Name) })
}

// part finds what t is made of that is an instance of a template, or else t itself if it is one.
func part(t *datatype.Type, template string) (datatype.Member, bool) {
	if templateOf(t.Name) == template {
		return datatype.Member{Type: t}, true
	}
	return search(t, func(m datatype.Member) bool { return templateOf(m.Type.Name) == template })
}

// search goes breadth first, to find a container's own field before that of its allocator or hasher.
func search(t *datatype.Type, matches func(datatype.Member) bool) (datatype.Member, bool) {
	const maxMembers = 256
	queue := []datatype.Member{{Type: t}}
	for i := 0; i < min(len(queue), maxMembers); i++ {
		outer := queue[i]
		if i > 0 && matches(outer) {
			return outer, true
		}
		members := slices.Clone(outer.Type.Members)
		for _, v := range outer.Type.Variants {
			members = append(members, v.Member)
		}
		for _, m := range members[:min(len(members), maxMembers)] {
			m.Offset += outer.Offset
			queue = append(queue, m)
		}
	}
	return datatype.Member{}, false
}

// param returns a template argument of t, or nil.
func param(t *datatype.Type, index int) *datatype.Type {
	if t == nil || index >= len(t.Params) {
		return nil
	}
	return t.Params[index]()
}

// contain makes l a container, whose storage is named after it. What it holds is resolved at the first
// use, since that may be the struct whose layout is being made. build is given the kind of the storage.
func (ls *layouts) contain(l *layout, element func() *layout, build func(storage *kind) visitor) {
	visit := once(func() visitor {
		held := element()
		if held == nil {
			return visitUntyped
		}
		return build(&kind{name: l.name, evidence: byContainer, layout: held, repeats: true})
	})
	l.slots = []slot{{size: l.size, visit: func(g *Graph, addr uint64, field string) { visit()(g, addr, field) }}}
}

// entry returns the layout of a map's pair, in which plain pointers are the fields "key" and "value".
func (ls *layouts) entry(pair *datatype.Type) *layout {
	if pair == nil {
		return nil
	}
	l := &layout{size: pair.Size}
	for name, fields := range map[string][]string{"key": {"first", "__0"}, "value": {"second", "__1"}} {
		if m, ok := member(pair, fields...); ok {
			l.embed(&datatype.Type{Name: "std::pair"}, m, named(ls.of(m.Type), name).slots, nil)
		}
	}
	slices.SortStableFunc(l.slots, func(a, b slot) int { return cmp.Compare(a.offset, b.offset) })
	return l
}

// named returns l with a name for the slots that have none.
func named(l *layout, field string) *layout {
	slots := slices.Clone(l.slots)
	for i := range slots {
		if slots[i].field == "" {
			slots[i].name("", field)
		}
	}
	return &layout{size: l.size, slots: slots}
}

func alignUp(offset, align uint64) uint64 {
	align = max(align, 1)
	return (offset + align - 1) / align * align
}
