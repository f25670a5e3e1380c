package debuginfo

import (
	"debug/dwarf"
	"fmt"
	"iter"
	"sync/atomic"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/symbolize/internal/spans"
)

const (
	maxUnits = 256 << 10
	maxDepth = 1024

	attrMIPSLinkageName dwarf.Attr = 0x2007 // what gcc and rustc write before DWARF 4

	// Split DWARF, from before DWARF 5.
	attrGNUDwoName, attrGNUDwoID, attrGNURangesBase, attrGNUAddrBase dwarf.Attr = 0x2130, 0x2131, 0x2132, 0x2133
)

// Unit types of DWARF 5 whose headers have more fields.
const (
	unitType         = 2
	unitSkeleton     = 4
	unitSplitCompile = 5
	unitSplitType    = 6
)

// objectIDs keeps the files apart in the cache without keeping them alive.
var objectIDs atomic.Uint64

// object is one file's sections, and the indexes that were built of them.
type object struct {
	data *Data
	file *objfile.File
	id   uint64

	info, abbrev, aranges, line, str, lineStr, strOffsets, addr, ranges, rnglists *section
	sections                                                                      map[string]*section
	// skeleton is set in the object of a split unit.
	skeleton *skeleton

	byOffset *spans.Table
	indexes  map[indexKey]spans.Table
}

// indexKey names one index of the unit at an offset.
type indexKey struct {
	unit uint64
	kind indexKind
}

type indexKind int

const (
	functionIndex indexKind = iota
	rowIndex
	scopeIndex
)

// newObject takes the sections whose names end in suffix.
func (d *Data) newObject(file *objfile.File, suffix string) *object {
	o := &object{data: d, file: file, id: objectIDs.Add(1), indexes: map[indexKey]spans.Table{}, sections: map[string]*section{}}
	for name, s := range map[string]**section{
		"info": &o.info, "abbrev": &o.abbrev, "aranges": &o.aranges, "line": &o.line, "str": &o.str, "line_str": &o.lineStr,
		"str_offsets": &o.strOffsets, "addr": &o.addr, "ranges": &o.ranges, "rnglists": &o.rnglists,
	} {
		*s = d.newSection(file, ".debug_"+name+suffix)
		o.sections[name] = *s
	}
	return o
}

func (o *object) dropWindows() {
	if o != nil {
		for _, s := range o.sections {
			s.window = nil
		}
	}
}

// unitExtents yields where each unit starts and ends, up to the first that is malformed.
func (o *object) unitExtents() iter.Seq2[uint64, uint64] {
	return func(yield func(start, end uint64) bool) {
		for c, count := o.info.at(0), 0; c.more(); count++ {
			start := c.pos
			c.contribution()
			if count == maxUnits {
				o.data.fail(fmt.Errorf("more than %d units", maxUnits))
			}
			if o.data.err != nil {
				return
			}
			if !yield(start, c.pos) {
				return
			}
		}
	}
}

func (o *object) unitAround(offset uint64) *unit {
	if o.byOffset == nil && o.data.err == nil {
		builder := spans.NewBuilder(o.data.arena)
		for start, end := range o.unitExtents() {
			builder.Add(start, end, start)
		}
		table, err := builder.Table()
		o.byOffset = &table
		o.data.fail(err)
	}
	if o.byOffset != nil {
		if span, ok := o.byOffset.Innermost(offset); ok {
			return o.unitAt(span.Start)
		}
	}
	return nil
}

// unit is a compilation unit, or a partial one that dwz made.
type unit struct {
	*object
	encoding
	start   uint64
	entries cursor
	abbrevs abbrevTable
	root    entry
	// splitID is shared by a skeleton and its split unit, whose offsets in .debug_ranges count from rangesBase.
	splitID, rangesBase uint64
}

func (o *object) unitAt(start uint64) *unit {
	u := &unit{object: o, start: start}
	units := o.info.at(start)
	c, offsetBytes := units.contribution()
	u.encoding = encoding{c.uint(2), offsetBytes}
	var abbrevOffset, addressSize uint64
	if u.version < 5 {
		abbrevOffset, addressSize = c.uint(offsetBytes), c.uint(1)
	} else {
		kind := c.byte()
		addressSize, abbrevOffset = c.uint(1), c.uint(offsetBytes)
		switch kind {
		case unitSkeleton, unitSplitCompile:
			u.splitID = c.uint(8)
		case unitType, unitSplitType:
			c.skip(8 + offsetBytes)
		}
	}
	if u.version < 2 || u.version > 5 || addressSize != addressBytes {
		c.malformed()
	}
	u.entries, u.abbrevs = c, o.abbrevsAt(abbrevOffset)
	u.read(&c, &u.root)
	u.splitID |= u.root.dwoID.number
	if o.skeleton != nil {
		u.inherit(o.skeleton)
	}
	return u
}

// index returns one of the unit's indexes, and has fill build it the first time.
func (u *unit) index(kind indexKind, fill func(*spans.Builder)) spans.Table {
	key := indexKey{u.start, kind}
	table, ok := u.indexes[key]
	if !ok && u.data.err == nil {
		builder := spans.NewBuilder(u.data.arena)
		fill(builder)
		table = u.data.finish(builder)
		u.indexes[key] = table
	}
	return table
}

// entry holds the attributes that matter here of one debugging information entry.
type entry struct {
	offset   uint64
	tag      dwarf.Tag // 0 ends a list of children
	children bool

	name, linkageName, origin value
	lowPC, highPC, rangeList  value
	callFile, callLine        value

	// Variables and types have these.
	dataType, byteSize, alignment, declaration, location, count, upperBound, bitSize, discriminant value

	// Only a root has these.
	language, compDir, stmtList, strOffsetsBase, addrBase, rnglistsBase value
	dwoName, dwoID, rangesBase                                          value
}

func (e *entry) slot(attr dwarf.Attr) *value {
	switch attr {
	case dwarf.AttrName:
		return &e.name
	case dwarf.AttrLinkageName, attrMIPSLinkageName:
		return &e.linkageName
	case dwarf.AttrAbstractOrigin, dwarf.AttrSpecification:
		return &e.origin
	case dwarf.AttrLowpc:
		return &e.lowPC
	case dwarf.AttrHighpc:
		return &e.highPC
	case dwarf.AttrRanges:
		return &e.rangeList
	case dwarf.AttrCallFile:
		return &e.callFile
	case dwarf.AttrCallLine:
		return &e.callLine
	case dwarf.AttrType, dwarf.AttrContainingType:
		return &e.dataType
	case dwarf.AttrByteSize:
		return &e.byteSize
	case dwarf.AttrAlignment:
		return &e.alignment
	case dwarf.AttrDeclaration:
		return &e.declaration
	case dwarf.AttrLocation, dwarf.AttrDataMemberLoc:
		return &e.location
	case dwarf.AttrCount:
		return &e.count
	case dwarf.AttrUpperBound:
		return &e.upperBound
	case dwarf.AttrBitSize:
		return &e.bitSize
	case dwarf.AttrDiscrValue:
		return &e.discriminant
	case dwarf.AttrLanguage:
		return &e.language
	case dwarf.AttrCompDir:
		return &e.compDir
	case dwarf.AttrStmtList:
		return &e.stmtList
	case dwarf.AttrStrOffsetsBase:
		return &e.strOffsetsBase
	case dwarf.AttrDwoName, attrGNUDwoName:
		return &e.dwoName
	case attrGNUDwoID:
		return &e.dwoID
	case attrGNURangesBase:
		return &e.rangesBase
	case dwarf.AttrAddrBase, attrGNUAddrBase:
		return &e.addrBase
	case dwarf.AttrRnglistsBase:
		return &e.rnglistsBase
	}
	return nil
}

func (u *unit) read(c *cursor, e *entry) {
	*e = entry{offset: c.pos}
	code := c.uleb()
	if code == 0 {
		return
	}
	layout := u.abbrevs[code]
	if layout == nil {
		c.malformed()
		return
	}
	e.tag, e.children = layout.tag, layout.children
	for _, f := range layout.fields {
		v := c.value(f.form, u.encoding)
		if slot := e.slot(f.attr); slot != nil {
			*slot = value{v.form, v.number | f.constant}
		}
	}
}

func (u *unit) entryAt(offset uint64) *entry {
	c, e := u.entries, new(entry)
	c.pos = offset
	u.read(&c, e)
	return e
}

// walk yields the unit's entries with their depth, 0 for the root. The entry is reused.
func (u *unit) walk() iter.Seq2[*entry, int] {
	return func(yield func(*entry, int) bool) {
		var e entry
		for c, depth := u.entries, 0; c.more(); {
			u.read(&c, &e)
			if e.tag == 0 {
				depth--
			} else if !yield(&e, depth) {
				return
			} else if e.children {
				depth++
			}
			if depth <= 0 {
				return
			}
			if depth > maxDepth {
				c.malformed()
			}
		}
	}
}
