package typegraph

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

const (
	maxSlots      = 4 << 10
	maxConditions = 16
	maxLayouts    = 256 << 10
	// maxIndirection is how many pointers and containers deep a type is named or resolved at once.
	maxIndirection = 8
)

// layout is where a type has pointers.
type layout struct {
	name  string
	size  uint64
	slots []slot
	// first is the layout of what the type starts with.
	first *layout
	// isFlexible means that the last field is an array which takes the rest of the block.
	isStruct, hasVtable, isFlexible bool
	isComplete                      bool
	// linked is nil until isLinked was asked.
	linked *bool
	// covered tells for each word whether a slot has it. It is nil until it is needed.
	covered []bool
	// What a pointer to this type may take a block for: one, many, a type of unknown size, or a larger one's start.
	single, array, opaque, header kind
}

// visitor makes the claims of the pointer or container at addr.
type visitor func(g *Graph, addr uint64, field string)

// slot is a pointer, an array or a container in a layout.
type slot struct {
	offset, size uint64
	// owner and path make up field, as in "server" and "clients.head".
	owner, path, field string
	when               []condition
	visit              visitor
	// target is set for a plain pointer that has a type, and element for an array.
	target  func() *layout
	element *layout
}

func (s *slot) fieldOr(field string) string {
	if s.field == "" {
		return field
	}
	return s.field
}

func (s *slot) name(owner, path string) {
	s.owner, s.path, s.field = owner, path, strings.Trim(owner+"."+path, ".")
}

// condition says that a slot is there only if a tag has one of values, or with except, none of them.
type condition struct {
	offset, size uint64
	values       []uint64
	except       bool
}

func (c *condition) holds(tag uint64) bool { return slices.Contains(c.values, tag) != c.except }

// isLinked reports whether the type points to its like, as the node of a list or a tree does.
func (l *layout) isLinked() bool {
	if l == nil {
		return false
	}
	if l.linked == nil {
		l.linked = new(slices.ContainsFunc(l.slots, func(s slot) bool {
			if s.element != nil && len(s.element.slots) == 1 {
				s = s.element.slots[0]
			}
			return s.target != nil && s.target() == l
		}))
	}
	return *l.linked
}

// slotAt returns the last slot that covers offset, or nil.
func (l *layout) slotAt(offset uint64) *slot {
	i, _ := slices.BinarySearchFunc(l.slots, offset, func(s slot, offset uint64) int { return cmp.Or(cmp.Compare(s.offset, offset), -1) })
	if i == 0 || offset-l.slots[i-1].offset >= l.slots[i-1].size {
		return nil
	}
	return &l.slots[i-1]
}

func (l *layout) hasPointerAt(offset uint64) bool {
	s := l.slotAt(offset)
	return s != nil && s.target != nil && s.when == nil
}

func (l *layout) fieldAt(offset uint64) string {
	s := l.slotAt(offset)
	switch {
	case s == nil || s.when != nil && slices.ContainsFunc(l.slots, func(o slot) bool { return o.offset == s.offset && o.field != s.field }):
		return ""
	case s.element != nil:
		return cmp.Or(s.element.fieldAt((offset-s.offset)%s.element.size), s.field)
	}
	return s.field
}

// layouts makes each layout once, though every unit of a program has its own copy of a type.
type layouts struct {
	define      func(name string) *datatype.Type
	byType      map[*datatype.Type]*layout
	bySignature map[string]*layout
	insides     map[insideKey]*kind
}

type insideKey struct {
	kind   *kind
	offset uint64
}

func newLayouts(define func(string) *datatype.Type) layouts {
	return layouts{define, map[*datatype.Type]*layout{}, map[string]*layout{}, map[insideKey]*kind{}}
}

// inside returns k as it is after a header, where a smart pointer or a vtable vouches for it.
func (ls *layouts) inside(k *kind, offset uint64) *kind {
	key := insideKey{k, offset}
	if ls.insides[key] == nil {
		ls.insides[key] = &kind{name: k.name, evidence: byContainer, layout: k.layout, offset: offset}
	}
	return ls.insides[key]
}

// later resolves a type at its first use. The result is nil for void.
func (ls *layouts) later(ref datatype.Ref) func() *layout {
	return once(func() *layout {
		if t := ref(); t != nil && t.Kind != datatype.Function {
			return ls.of(t)
		}
		return nil
	})
}

func once[T any](get func() T) func() T {
	var value T
	return func() T {
		if get != nil {
			value, get = get(), nil
		}
		return value
	}
}

func (ls *layouts) of(t *datatype.Type) *layout {
	if l := ls.byType[t]; l != nil {
		return l.completeOrEmpty()
	}
	if t.Declared {
		if defined := ls.define(t.Name); defined != nil && !defined.Declared {
			ls.byType[t] = ls.of(defined)
			return ls.byType[t]
		}
	}
	signature := signatureOf(t)
	l := ls.bySignature[signature]
	if l != nil {
		ls.byType[t] = l
		return l.completeOrEmpty()
	}
	l = &layout{name: nameOf(t, 0), size: t.Size, isStruct: t.Kind == datatype.Struct || t.Kind == datatype.Union}
	if ls.byType[t] = l; signature != "" {
		ls.bySignature[signature] = l
	}
	if len(ls.byType) < maxLayouts {
		ls.fill(l, t)
	}
	slices.SortStableFunc(l.slots, func(a, b slot) int { return cmp.Compare(a.offset, b.offset) })
	l.single = kind{name: l.name, evidence: byPointer, layout: l}
	l.array = kind{name: l.name + "[]", evidence: byGuess, layout: l, repeats: true}
	l.opaque, l.header = kind{name: l.name, evidence: byGuess}, kind{evidence: byGuess, layout: l}
	if l.isStruct {
		l.array.evidence = byPointer
	}
	l.isComplete = true
	return l
}

// completeOrEmpty keeps a layout from containing itself, which two types of one name could bring about.
func (l *layout) completeOrEmpty() *layout {
	if l.isComplete {
		return l
	}
	return &layout{size: l.size}
}

// signatureOf is equal for the copies of one struct, and empty for other types.
func signatureOf(t *datatype.Type) string {
	if t.Name == "" || t.Kind != datatype.Struct && t.Kind != datatype.Union {
		return ""
	}
	signature := fmt.Appendf(nil, "%s %d", t.Name, t.Size)
	for _, m := range t.Members {
		signature = fmt.Appendf(signature, " %s@%d", m.Name, m.Offset)
	}
	return string(signature)
}

func (ls *layouts) fill(l *layout, t *datatype.Type) {
	switch t.Kind {
	case datatype.Pointer:
		l.slots = []slot{ls.pointer(t)}
	case datatype.Array:
		ls.fillArray(l, t)
	case datatype.Union:
		ls.fillUnion(l, t)
	case datatype.Struct:
		if !ls.fillCxx(l, t) && !ls.fillRust(l, t) {
			ls.fillStruct(l, t)
		}
	}
}

func (ls *layouts) pointer(t *datatype.Type) slot {
	target := ls.later(t.Target)
	s := slot{size: wordBytes, visit: func(g *Graph, addr uint64, field string) {
		if pointer := g.word(addr); pointer != 0 {
			g.follow(pointer, field, target())
		}
	}}
	// A void* often holds a number.
	if t.Target() != nil {
		s.target = target
	}
	return s
}

func visitUntyped(g *Graph, addr uint64, field string) { g.follow(g.word(addr), field, nil) }

func (ls *layouts) fillArray(l *layout, t *datatype.Type) {
	element := ls.of(t.Element)
	l.first, l.isFlexible = element, t.Count <= 1
	if len(element.slots) == 0 || element.size == 0 {
		return
	}
	s := slot{size: t.Size, element: element, visit: func(g *Graph, addr uint64, field string) {
		count := t.Count
		if count == 0 {
			block, ok := g.heap.Find(addr - 1)
			if !ok {
				return
			}
			count = (g.heap.Blocks[block].End - addr) / element.size
		}
		g.scan(addr, count, element, field)
	}}
	if t.Count == 0 {
		s.size = ^uint64(0)
	}
	l.slots = []slot{s}
}

func (ls *layouts) fillStruct(l *layout, t *datatype.Type) {
	for _, m := range t.Members {
		if m.Offset > t.Size || m.Type.Size > t.Size-m.Offset {
			continue
		}
		member := ls.of(m.Type)
		if m.Offset == 0 && (l.first == nil || member.size > l.first.size) {
			l.first = member
		}
		if strings.HasPrefix(m.Name, "_vptr") || m.IsBase && member.hasVtable {
			l.hasVtable = true
		}
		l.isFlexible = member.isFlexible && !isLibrary(t.Name) && m.Offset > 0
		if !strings.HasPrefix(m.Name, "_vptr") {
			l.embed(t, m, member.slots, nil)
		}
	}
	var values []uint64
	for _, v := range t.Variants {
		if t.Tag != nil && !v.Default {
			values = append(values, lowBytes(v.Value, t.Tag.Type.Size))
		}
	}
	for _, v := range t.Variants {
		var when []condition
		if t.Tag != nil {
			when = []condition{{t.Tag.Offset, t.Tag.Type.Size, []uint64{lowBytes(v.Value, t.Tag.Type.Size)}, v.Default}}
			if v.Default {
				when[0].values = values
			}
		}
		l.embed(t, v.Member, ls.of(v.Type).slots, when)
	}
}

// embed adds the slots of t's member m. The fields of a library's types have no names, since a
// user knows Order.items and not _M_impl._M_start.
func (l *layout) embed(t *datatype.Type, m datatype.Member, slots []slot, when []condition) {
	for _, s := range slots {
		if len(l.slots) == maxSlots || len(s.when) == maxConditions {
			return
		}
		s.offset, s.when = s.offset+m.Offset, slices.Clone(s.when)
		for i := range s.when {
			s.when[i].offset += m.Offset
		}
		s.when = append(s.when, when...)
		name := m.Name
		// Rust calls the fields of a tuple __0, __1 and so on.
		if strings.HasPrefix(name, "__") && strings.Trim(name, "_0123456789") == "" {
			name = ""
		}
		if path := strings.Trim(name+"."+s.path, "."); !isLibrary(t.Name) && path != "" && !(m.IsBase && s.path != "") {
			s.name(bareName(t.Name), path)
		}
		l.slots = append(l.slots, s)
	}
}

// fillUnion trusts a member only if no other has a pointer. Otherwise it knows just where pointers may be.
func (ls *layouts) fillUnion(l *layout, t *datatype.Type) {
	holders := 0
	for _, m := range t.Members {
		if member := ls.of(m.Type); len(member.slots) > 0 && member.size <= t.Size {
			holders++
			l.embed(t, m, member.slots, nil)
		}
	}
	if holders <= 1 {
		return
	}
	slices.SortStableFunc(l.slots, func(a, b slot) int { return cmp.Compare(a.offset, b.offset) })
	l.slots = slices.CompactFunc(l.slots, func(a, b slot) bool { return a.offset == b.offset })
	for i, s := range l.slots {
		l.slots[i] = slot{offset: s.offset, size: wordBytes, visit: visitUntyped}
	}
}
