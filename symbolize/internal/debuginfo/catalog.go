package debuginfo

import (
	"cmp"
	"context"
	"debug/dwarf"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

const (
	maxVariables   = 1 << 20
	maxDefinitions = 2 << 20
	maxCachedNames = 4 << 20

	languageRust = 0x1c
)

// The operations that a variable's or a member's location may have (DWARF 5, section 7.7.1).
const (
	opAddr           = 0x03
	opConst4u        = 0x0c
	opConst8u        = 0x0e
	opPlusUconst     = 0x23
	opFormTLSAddress = 0x9b
	opAddrx          = 0xa1
	opGNUPushTLS     = 0xe0
)

// place is where an entry is.
type place struct {
	object *object
	offset uint64
}

// definition is a named struct. Its place is zero if several of that name differ in size.
type definition struct {
	place
	size uint64
}

// catalog implements datatype.Catalog.
type catalog struct {
	data *Data
	// locked runs work while nothing else uses data.
	locked                func(work func())
	globals, threadLocals []datatype.Variable
	definitions           map[nameHash]definition
	types                 map[place]*datatype.Type
	hasRust               bool
	err                   error
}

// Catalog indexes the file's variables and structs. Call it inside locked, which the result uses for later reads.
func (d *Data) Catalog(ctx context.Context, locked func(func())) datatype.Catalog {
	c := &catalog{data: d, locked: locked, definitions: map[nameHash]definition{}, types: map[place]*datatype.Type{}}
	names := map[value]nameHash{}
	for _, o := range []*object{d.main, d.supplement} {
		if o == nil {
			continue
		}
		clear(names)
		for start := range o.unitExtents() {
			if ctx.Err() != nil {
				break
			}
			c.index(o.unitAt(start), names)
			c.keepError()
		}
		c.keepError()
	}
	for _, variables := range [][]datatype.Variable{c.globals, c.threadLocals} {
		slices.SortStableFunc(variables, func(a, b datatype.Variable) int { return cmp.Compare(a.Addr, b.Addr) })
	}
	return c
}

func (c *catalog) Variables() (globals, threadLocals []datatype.Variable) {
	return c.globals, c.threadLocals
}

func (c *catalog) HasRust() bool { return c.hasRust }

func (c *catalog) Err() error { return c.err }

func (c *catalog) keepError() { c.err = cmp.Or(c.err, c.data.takeError()) }

func (c *catalog) Find(name string) *datatype.Type {
	return c.lazily(func() *datatype.Type { return c.defined(name, 0) })()
}

func (c *catalog) defined(name string, depth int) *datatype.Type {
	var hash nameHash
	for _, part := range datatype.Split(name, "::") {
		hash = hash.within(hashOf(part))
	}
	if found := c.definitions[hash]; found.object != nil {
		return c.typeAt(found.object.unitAround(found.offset), found.offset, depth)
	}
	return nil
}

// index takes in one unit. names saves reading a string again, as most recur in every unit.
func (c *catalog) index(u *unit, names map[value]nameHash) {
	c.hasRust = c.hasRust || u.root.language.number == languageRust
	var scopes [maxDepth + 2]nameHash
	// A class that is defined outside its scope refers to an earlier declaration.
	declared := map[uint64]nameHash{}
	for e, depth := range u.walk() {
		scopes[depth+1] = scopes[depth]
		switch e.tag {
		case dwarf.TagVariable:
			c.addVariable(u, e)
		case dwarf.TagNamespace, dwarf.TagClassType, dwarf.TagStructType, dwarf.TagUnionType:
			hash := scopes[depth].within(u.hashName(e, names))
			if e.origin.present() {
				hash = declared[u.start+e.origin.number]
			}
			switch scopes[depth+1] = hash; {
			case e.declaration.present():
				declared[e.offset] = hash
			case e.byteSize.present() && (e.name.present() || e.origin.present()):
				c.addDefinition(hash, definition{place{u.object, e.offset}, e.byteSize.number})
			}
		}
	}
}

func (c *catalog) addDefinition(hash nameHash, d definition) {
	switch known, ok := c.definitions[hash]; {
	case ok && known.size != d.size:
		c.definitions[hash] = definition{}
	case !ok && len(c.definitions) < maxDefinitions:
		c.definitions[hash] = d
	case !ok:
		c.err = cmp.Or(c.err, fmt.Errorf("%s has more than the limit of %d types", c.data.Path(), maxDefinitions))
	}
}

func (c *catalog) addVariable(u *unit, e *entry) {
	addr, threadLocal, ok := u.location(e.location)
	if !ok {
		return
	}
	list, at := &c.globals, place{u.object, e.offset}
	if threadLocal {
		list = &c.threadLocals
	}
	if len(*list) == maxVariables {
		c.err = cmp.Or(c.err, fmt.Errorf("%s has more than the limit of %d variables", c.data.Path(), maxVariables))
		return
	}
	*list = append(*list, datatype.Variable{Addr: addr, Type: c.lazily(func() *datatype.Type { return c.typeOfVariable(at) })})
}

func (c *catalog) typeOfVariable(at place) *datatype.Type {
	u, offset := at.object.unitAround(at.offset), at.offset
	for hops := 0; u != nil && hops < maxOriginHops; hops++ {
		e := u.entryAt(offset)
		if e.dataType.present() {
			return c.follow(u, e.dataType, 0)
		}
		u, offset = u.follow(e.origin)
	}
	return nil
}

// expression returns a cursor on a DWARF expression, which is empty if v is none.
func (u *unit) expression(v value) cursor {
	c := u.info.at(v.number)
	var length uint64
	switch v.form {
	case formBlock1:
		length = c.uint(1)
	case formExprloc, formBlock:
		length = c.uleb()
	}
	c.end = min(c.end, c.pos+length)
	return c
}

// location understands a fixed address, with any offset, and an offset in the file's TLS.
func (u *unit) location(v value) (addr uint64, threadLocal, ok bool) {
	c := u.expression(v)
	if !c.more() {
		return 0, false, false
	}
	switch op := c.byte(); op {
	case opAddr:
		addr = c.uint(addressBytes)
	case opAddrx:
		addr = u.indexedAddress(c.uleb())
	case opConst4u, opConst8u:
		addr = c.uint(map[byte]uint64{opConst4u: 4, opConst8u: 8}[op])
		return addr, true, c.more() && slices.Contains([]byte{opFormTLSAddress, opGNUPushTLS}, c.byte()) && !c.more()
	default:
		return 0, false, false
	}
	if discarded(addr) {
		return 0, false, false
	}
	// LLVM merges globals, and then gives each an offset.
	if c.more() {
		if c.byte() != opPlusUconst {
			return 0, false, false
		}
		addr += c.uleb()
	}
	return addr, false, !c.more()
}

// nameHash stands for a qualified name, however its template arguments are spelled.
type nameHash uint64

var nameSeed = maphash.MakeSeed()

func (h nameHash) within(part nameHash) nameHash {
	return nameHash(maphash.Comparable(nameSeed, [2]nameHash{h, part}))
}

func (u *unit) hashName(e *entry, known map[value]nameHash) nameHash {
	if !e.name.present() {
		return hashOf(scopeName(declaration{entry: e}, ""))
	}
	// An index means another string in every unit.
	v := e.name
	if v.form >= formStrx1 && v.form <= formStrx4 || v.form == formStrx {
		v = value{formStrp, u.strOffsets.element(u.root.strOffsetsBase.number, v.number, u.offsetBytes)}
	}
	hash, ok := known[v]
	if !ok {
		if hash = hashOf(u.text(v, u.info)); v.form != formString && len(known) < maxCachedNames {
			known[v] = hash
		}
	}
	return hash
}

// hashOf takes gcc's "long unsigned int const" and clang's "const unsigned long" for the same:
// words between two signs count in any order, and "int" beside its qualifiers not at all.
func hashOf(part string) (hash nameHash) {
	var words nameHash
	var sized, hasInt bool
	for rest := part + ";"; rest != ""; {
		end := strings.IndexAny(rest, " <>,*&()[]:;")
		word, sign := rest[:end], rest[end]
		rest = rest[end+1:]
		if word != "" && word[0] >= '0' && word[0] <= '9' {
			word = strings.TrimRight(word, "uUlL")
		}
		sized = sized || word == "long" || word == "short" || word == "unsigned"
		if word == "int" {
			hasInt = true
		} else if word != "" {
			words += nameHash(maphash.String(nameSeed, word))
		}
		if sign != ' ' {
			if hasInt && !sized {
				words++
			}
			hash, words, sized, hasInt = hash.within(words).within(nameHash(sign)), 0, false, false
		}
	}
	return hash
}
