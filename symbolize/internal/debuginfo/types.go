package debuginfo

import (
	"cmp"
	"debug/dwarf"
	"fmt"
	"iter"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

const (
	maxTypes     = 256 << 10
	maxMembers   = 4 << 10
	maxTypeDepth = 128
)

// lazily makes a Ref of a read, which then needs no lock of the caller's.
func (c *catalog) lazily(read func() *datatype.Type) datatype.Ref {
	return func() (t *datatype.Type) {
		c.locked(func() {
			if c.data.readBudget < 0 {
				return
			}
			c.data.readBudget += readBudgetPerLookup
			t = read()
			if c.data.err != nil {
				t = nil
			}
			c.keepError()
		})
		return t
	}
}

// refer returns the type that an attribute names, to be read later. The unit is not kept for that.
func (c *catalog) refer(u *unit, v value) datatype.Ref {
	u, offset := u.follow(v)
	if u == nil {
		return func() *datatype.Type { return nil }
	}
	o, start := u.object, u.start
	return c.lazily(func() *datatype.Type { return c.typeAt(o.unitAt(start), offset, 0) })
}

func (c *catalog) follow(u *unit, v value, depth int) *datatype.Type {
	u, offset := u.follow(v)
	return c.typeAt(u, offset, depth)
}

// typeAt reads a type with all that it contains by value.
func (c *catalog) typeAt(u *unit, offset uint64, depth int) *datatype.Type {
	if u == nil || c.data.err != nil {
		return nil
	}
	at := place{u.object, offset}
	t, known := c.types[at]
	switch {
	case known:
	case len(c.types) >= maxTypes:
		c.data.fail(fmt.Errorf("more than the limit of %d types are in use", maxTypes))
	case depth > maxTypeDepth:
		c.data.fail(errMalformed)
	default:
		// It reads as nil meanwhile, so that no type contains itself.
		c.types[at] = nil
		if t = c.readType(u, u.entryAt(offset), depth+1); c.data.err == nil {
			c.types[at] = t
		}
	}
	return t
}

func (c *catalog) readType(u *unit, e *entry, depth int) *datatype.Type {
	t := &datatype.Type{Name: u.text(e.name, u.info), Size: e.byteSize.number}
	switch e.tag {
	case dwarf.TagConstType, dwarf.TagVolatileType, dwarf.TagRestrictType, dwarf.TagAtomicType:
		return c.follow(u, e.dataType, depth)
	case dwarf.TagTypedef:
		return withName(c.follow(u, e.dataType, depth), t.Name)
	case dwarf.TagPointerType, dwarf.TagReferenceType, dwarf.TagRvalueReferenceType:
		t.Kind, t.Size, t.Target = datatype.Pointer, addressBytes, c.refer(u, e.dataType)
	case dwarf.TagSubroutineType:
		t.Kind = datatype.Function
	case dwarf.TagArrayType:
		return c.readArray(u, e, depth)
	case dwarf.TagStructType, dwarf.TagClassType, dwarf.TagUnionType:
		return c.readStruct(u, e, depth)
	}
	t.Align = max(t.Size&-t.Size, 1)
	return t
}

// withName gives a typedef's name to a struct that has none, and to a number, as uint8_t says more than unsigned char.
func withName(t *datatype.Type, name string) *datatype.Type {
	if t == nil || t.Kind != datatype.Scalar && (t.Name != "" || t.Kind != datatype.Struct && t.Kind != datatype.Union) {
		return t
	}
	if t.Kind == datatype.Scalar && !(strings.Contains(name, "int") && strings.HasSuffix(name, "_t")) {
		return t
	}
	named := *t
	named.Name = name
	return &named
}

func (c *catalog) readArray(u *unit, e *entry, depth int) *datatype.Type {
	element := c.follow(u, e.dataType, depth)
	if element == nil {
		return nil
	}
	count := uint64(1)
	for dimension := range u.children(e) {
		switch {
		case dimension.count.isConstant():
			count *= dimension.count.number
		case dimension.upperBound.isConstant():
			count *= dimension.upperBound.number + 1
		default:
			count = 0
		}
	}
	return &datatype.Type{Kind: datatype.Array, Element: element, Count: count, Size: count * element.Size, Align: element.Align}
}

func (c *catalog) readStruct(u *unit, e *entry, depth int) *datatype.Type {
	_, scopes := u.nameOf(e)
	t := &datatype.Type{Kind: datatype.Struct, Name: strings.Join(scopes, "::"), Size: e.byteSize.number, Align: max(e.alignment.number, 1)}
	if e.tag == dwarf.TagUnionType {
		t.Kind = datatype.Union
	}
	if t.Declared = e.declaration.present(); t.Declared {
		return cmp.Or(c.defined(t.Name, depth), t)
	}
	if strings.HasSuffix(t.Name, "::{vtable_type}") {
		t.Target = c.refer(u, e.dataType)
	}
	for child := range u.children(e) {
		switch child.tag {
		case dwarf.TagMember, dwarf.TagInheritance:
			if member, ok := c.readMember(u, child, depth); ok {
				t.Members, t.Align = append(t.Members, member), max(t.Align, member.Type.Align, child.alignment.number)
			}
		case dwarf.TagTemplateTypeParameter:
			t.Params = append(t.Params, c.refer(u, child.dataType))
		case dwarf.TagVariantPart:
			c.readVariants(u, child, t, depth)
		}
		if len(t.Members)+len(t.Params) > maxMembers {
			break
		}
	}
	return t
}

func (c *catalog) readMember(u *unit, e *entry, depth int) (m datatype.Member, ok bool) {
	// Before DWARF 5, a static member is a declaration among the fields.
	if e.declaration.present() || e.bitSize.present() {
		return m, false
	}
	m = datatype.Member{Name: u.text(e.name, u.info), Offset: e.location.number, IsBase: e.tag == dwarf.TagInheritance}
	if e.location.present() && !e.location.isConstant() {
		x := u.expression(e.location)
		if !x.more() || x.byte() != opPlusUconst {
			return m, false
		}
		m.Offset = x.uleb()
	}
	m.Type = c.follow(u, e.dataType, depth)
	return m, m.Type != nil
}

func (c *catalog) readVariants(u *unit, part *entry, t *datatype.Type, depth int) {
	for child := range u.children(part) {
		if child.tag == dwarf.TagMember {
			if tag, ok := c.readMember(u, child, depth); ok {
				t.Tag = &tag
			}
			continue
		}
		for field := range u.children(child) {
			member, ok := c.readMember(u, field, depth)
			// A value of 128 bits is a block, which no tag is compared with here.
			if ok && len(t.Variants) < maxMembers && (child.discriminant.isConstant() || !child.discriminant.present()) {
				t.Variants = append(t.Variants, datatype.Variant{Member: member, Value: child.discriminant.number, Default: !child.discriminant.present()})
			}
		}
	}
}

func (v value) isConstant() bool {
	switch v.form {
	case formData1, formData2, formData4, formData8, formSdata, formUdata, formImplicitConst:
		return true
	}
	return false
}

// children yields the entries directly below parent. The entry is reused.
func (u *unit) children(parent *entry) iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		from := *u
		from.entries.pos = parent.offset
		for e, depth := range from.walk() {
			if depth == 1 && !yield(e) {
				return
			}
		}
	}
}
