package debuginfo

import (
	"debug/dwarf"
	"unsafe"

	"github.com/allocprof/allocprof/internal/base/lru"
)

const (
	maxAbbrevs        = 16 << 10
	maxFields         = 64 // of one abbreviation
	maxFieldsPerTable = 128 << 10
)

// Cache holds the parsed abbreviation tables of all files.
type Cache = lru.Cache[abbrevKey, abbrevTable]

// NewCache returns a cache that holds up to limit bytes.
func NewCache(limit int64) *Cache { return lru.New[abbrevKey, abbrevTable](limit) }

type abbrevKey struct{ object, offset uint64 }

// abbrevTable gives the layout of entries by their code.
type abbrevTable map[uint64]*abbrev

type abbrev struct {
	tag      dwarf.Tag
	children bool
	fields   []field
}

type field struct {
	attr     dwarf.Attr
	form     form
	constant uint64 // for formImplicitConst
}

func (o *object) abbrevsAt(offset uint64) abbrevTable {
	const mapEntryBytes = 32
	key := abbrevKey{o.id, offset}
	table, ok := o.data.cache.Get(key)
	if ok {
		return table
	}
	table = abbrevTable{}
	var fields []field
	c, total := o.abbrev.at(offset), 0
	for code := c.uleb(); code != 0; code = c.uleb() {
		a := &abbrev{tag: dwarf.Tag(c.uleb()), children: c.byte() != 0}
		fields = readFields(&c, fields[:0])
		a.fields = append(a.fields, fields...)
		table[code] = a
		if total += cap(a.fields); total > maxFieldsPerTable || len(table) > maxAbbrevs {
			c.malformed()
		}
	}
	if o.data.err == nil {
		o.data.cache.Put(key, table, len(table)*(int(unsafe.Sizeof(abbrev{}))+mapEntryBytes)+total*int(unsafe.Sizeof(field{})))
	}
	return table
}

func readFields(c *cursor, fields []field) []field {
	for {
		f := field{attr: dwarf.Attr(c.uleb()), form: form(c.uleb())}
		if f.attr == 0 && f.form == 0 {
			return fields
		}
		if f.form == formImplicitConst {
			f.constant = uint64(c.sleb())
		}
		if fields = append(fields, f); len(fields) > maxFields {
			c.malformed()
		}
	}
}
