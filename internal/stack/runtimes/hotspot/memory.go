package hotspot

import (
	"bytes"
	"encoding/binary"
	"io"
)

const (
	wordBytes = 8
	pageBytes = 4096
	// maxNameBytes bounds a name. Java allows 65,535, which no real class or method comes near.
	maxNameBytes = 1024
)

// record is a copy of one of the JVM's structures. What lies outside it reads as zero, since the
// offsets are the target's word too.
type record []byte

func (r record) from(offset uint64) record { return r[min(offset, uint64(len(r))):] }

func (r record) number(offset uint64, size int) uint64 {
	var value [wordBytes]byte
	if rest := r.from(offset); len(rest) >= size {
		copy(value[:], rest[:size])
	}
	return binary.LittleEndian.Uint64(value[:])
}

func (r record) u8(offset uint64) uint64   { return r.number(offset, 1) }
func (r record) u16(offset uint64) uint64  { return r.number(offset, 2) }
func (r record) u32(offset uint64) uint64  { return r.number(offset, 4) }
func (r record) word(offset uint64) uint64 { return r.number(offset, wordBytes) }

func (r record) text(offset uint64) string {
	text, _, _ := bytes.Cut(r.from(offset), []byte{0})
	return string(text)
}

// memory is the target's.
type memory struct {
	from io.ReaderAt
	// pagesRead measures the work of a sample. A smaller read counts as one.
	pagesRead uint64
}

// read returns nil unless all of the bytes can be read.
func (m *memory) read(addr, size uint64) record {
	const most = 1 << 20
	if addr < pageBytes || int64(addr) < 0 || size > most {
		return nil
	}
	m.pagesRead += 1 + size/pageBytes
	r := make(record, size)
	if n, _ := m.from.ReadAt(r, int64(addr)); n < len(r) {
		return nil
	}
	return r
}

// readUpTo is for data whose end is not known, and may be the end of a mapping.
func (m *memory) readUpTo(addr, size uint64) record {
	if r := m.read(addr, size); r != nil {
		return r
	}
	return m.read(addr, min(size, pageBytes-addr%pageBytes))
}

func (m *memory) u32(addr uint64) uint64  { return m.read(addr, 4).u32(0) }
func (m *memory) word(addr uint64) uint64 { return m.read(addr, wordBytes).word(0) }

// text reads a short C string.
func (m *memory) text(addr uint64) string { return m.readUpTo(addr, 96).text(0) }
