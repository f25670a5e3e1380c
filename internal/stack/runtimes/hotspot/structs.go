package hotspot

import (
	"cmp"
	"io"
)

// structs is libjvm's description of itself, which it exports for debuggers. "Type::_field" gives
// an offset, or the address of a static field, and "Type" a size.
type structs struct {
	values  map[string]uint64
	missing string // the first that was needed and not found
}

// readStructs returns nil if the tables cannot be read yet.
func readStructs(m *memory, symbols map[string]uint64, bias uint64) *structs {
	exported := func(name string) uint64 { return m.word(symbols[name] + bias) }
	fields, fieldStride := exported("Structs"), exported("StructEntryArrayStride")
	owner, field := exported("StructEntryTypeNameOffset"), exported("StructEntryFieldNameOffset")
	isStatic, offset, address := exported("StructEntryIsStaticOffset"), exported("StructEntryOffsetOffset"), exported("StructEntryAddressOffset")
	types, typeStride := exported("Types"), exported("TypeEntryArrayStride")
	typeName, size := exported("TypeEntryTypeNameOffset"), exported("TypeEntrySizeOffset")

	// The tables and their names fill a few dozen pages, where single reads would be thousands.
	m = &memory{from: &pageCache{memory: m, pages: map[uint64]record{}}}
	s := &structs{values: map[string]uint64{}}
	whole := eachEntry(m, fields, fieldStride, owner, func(name string, entry record) {
		value := entry.word(offset)
		if entry.u32(isStatic) != 0 {
			value = entry.word(address)
		}
		s.values[name+"::"+m.text(entry.word(field))] = value
	}) && eachEntry(m, types, typeStride, typeName, func(name string, entry record) { s.values[name] = entry.word(size) })
	if !whole {
		return nil
	}
	return s
}

// eachEntry reads a table that ends with a nameless entry, and reports whether it had any other.
func eachEntry(m *memory, table, stride, nameOffset uint64, visit func(name string, entry record)) bool {
	const maxEntries, maxStride = 8192, 256
	for i := range uint64(maxEntries) {
		entry := m.read(table+i*stride, min(stride, maxStride))
		if entry.word(nameOffset) == 0 {
			return i > 0 && entry != nil
		}
		visit(m.text(entry.word(nameOffset)), entry)
	}
	return true
}

func (s *structs) has(name string) bool {
	_, ok := s.values[name]
	return ok
}

// need returns the value of whichever of a field's names this version uses.
func (s *structs) need(names ...string) uint64 {
	for _, name := range names {
		if value, ok := s.values[name]; ok {
			return value
		}
	}
	s.missing = cmp.Or(s.missing, names[0])
	return 0
}

// pageCache reads each page of memory that does not change once.
type pageCache struct {
	memory *memory
	pages  map[uint64]record
}

func (c *pageCache) ReadAt(to []byte, addr int64) (n int, err error) {
	const maxPages = 1024
	for n < len(to) {
		at := uint64(addr) + uint64(n)
		start := at &^ (pageBytes - 1)
		if c.pages[start] == nil && len(c.pages) < maxPages {
			c.pages[start] = c.memory.read(start, pageBytes)
		}
		if c.pages[start] == nil {
			return n, io.EOF
		}
		n += copy(to[n:], c.pages[start][at-start:])
	}
	return n, nil
}
