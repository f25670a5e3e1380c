package debuginfo

import (
	"bytes"
	"debug/elf"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

const (
	maxSectionBytes = 4 << 30
	// A section that unpacks to more than bombBytes, and by more than this ratio, is a decompression bomb.
	bombBytes           = 64 << 20
	maxCompressionRatio = 256
	// A window starts small, for single entries, and doubles while a section is read in order.
	minWindowBytes = 256
	maxWindowBytes = 64 << 10
	maxStringBytes = 16 << 10
	addressBytes   = 8
)

// section is read through one window, which lives no longer than a lookup.
type section struct {
	data     *Data
	file     *objfile.File
	header   *elf.Section // nil once the section was opened, or if there is none
	contents *io.SectionReader
	inFile   bool  // contents is no copy
	err      error // why it could not be opened
	size     uint64
	window   []byte
	windowAt uint64
}

// findSection also knows the name that a section has when it is compressed in GNU's old way. Of
// several with one name it takes the last: gcc puts the type units of a .dwo file first.
func findSection(file *objfile.File, name string) *elf.Section {
	for _, header := range slices.Backward(file.ELF.Sections) {
		if (header.Name == name || header.Name == ".z"+name[1:]) && header.Type != elf.SHT_NOBITS {
			return header
		}
	}
	return nil
}

func (d *Data) newSection(file *objfile.File, name string) *section {
	return &section{data: d, file: file, header: findSection(file, name)}
}

func (s *section) open() {
	header := s.header
	s.header = nil
	var unpacked io.Reader
	if header.Flags&elf.SHF_COMPRESSED != 0 || strings.HasPrefix(header.Name, ".z") {
		unpacked = header.Open() // which also gives a .zdebug section its unpacked Size
	}
	var err error
	switch {
	case header.Size > maxSectionBytes:
		err = fmt.Errorf("%d bytes is over the limit of %d", header.Size, maxSectionBytes)
	case header.Offset+header.FileSize > uint64(s.file.Size):
		err = io.ErrUnexpectedEOF
	case unpacked == nil:
		s.contents, s.inFile = io.NewSectionReader(s.file, int64(header.Offset), int64(header.Size)), true
	case header.Size > bombBytes && header.Size/maxCompressionRatio > header.FileSize:
		err = fmt.Errorf("%d bytes claim to unpack to %d", header.FileSize, header.Size)
	default:
		s.contents, err = s.data.arena.Keep(unpacked, int64(header.Size))
	}
	if err != nil {
		s.err = fmt.Errorf("%s: %w", header.Name, err)
		return
	}
	s.size = header.Size
	s.data.readBudget += readBudgetPerByte * int64(s.size)
}

// from returns some of the bytes from pos on; none after a fault.
func (s *section) from(pos uint64) []byte {
	if pos-s.windowAt >= uint64(len(s.window)) {
		s.slide(pos)
		return s.window
	}
	return s.window[pos-s.windowAt:]
}

func (s *section) slide(pos uint64) {
	size := uint64(minWindowBytes)
	if length := uint64(len(s.window)); pos-s.windowAt < 2*length {
		size = min(max(2*length, size), maxWindowBytes)
	}
	size = min(size, s.size-pos)
	if uint64(cap(s.window)) < size {
		s.window = make([]byte, size)
	}
	s.window, s.windowAt = s.window[:size], pos
	err := errOverBudget
	if s.data.readBudget -= int64(size); s.data.readBudget >= 0 {
		_, err = s.contents.ReadAt(s.window, int64(pos))
	}
	if err != nil {
		s.window = nil
		s.data.fail(err)
	}
}

// cursor reads a part of a section in order. A read past its end is a fault of the lookup.
type cursor struct {
	section  *section
	pos, end uint64
}

func (s *section) at(pos uint64) cursor {
	if s.header != nil {
		s.open()
	}
	s.data.fail(s.err)
	return cursor{s, pos, s.size}
}

func (c *cursor) more() bool { return c.pos < c.end && c.section.data.err == nil }

func (c *cursor) malformed() { c.section.data.fail(errMalformed) }

func (c *cursor) available() []byte {
	if !c.more() {
		c.malformed()
		return nil
	}
	return c.section.from(c.pos)
}

func (c *cursor) byte() byte {
	data := c.available()
	if len(data) == 0 {
		return 0
	}
	c.pos++
	return data[0]
}

func (c *cursor) skip(n uint64) {
	if c.pos > c.end || n > c.end-c.pos {
		c.malformed()
		return
	}
	c.pos += n
}

// uint reads a little-endian number of the given size.
func (c *cursor) uint(size uint64) (value uint64) {
	for i := range size {
		value |= uint64(c.byte()) << (8 * i)
	}
	return value
}

func (c *cursor) leb() (value uint64, bits uint) {
	const maxBits = 128 // assemblers may pad
	for bits < maxBits {
		b := c.byte()
		value |= uint64(b&0x7f) << bits
		bits += 7
		if b < 0x80 {
			return value, bits
		}
	}
	c.malformed()
	return 0, bits
}

func (c *cursor) uleb() uint64 {
	value, _ := c.leb()
	return value
}

func (c *cursor) sleb() int64 {
	value, bits := c.leb()
	unused := 64 - min(bits, 64)
	return int64(value<<unused) >> unused
}

// string reads a whole string, and returns up to limit bytes of it.
func (c *cursor) string(limit int) string {
	var text []byte
	for {
		data := c.available()
		part, _, ended := bytes.Cut(data, []byte{0})
		text = append(text, part[:min(len(part), limit-len(text))]...)
		c.pos += uint64(len(part))
		if ended || len(data) == 0 {
			c.skip(1)
			return string(text)
		}
	}
}

// contribution reads the length that starts a unit, a line program or a set of ranges, and moves
// past the whole. It returns a cursor on the contents, and the size of section offsets in them.
func (c *cursor) contribution() (contents cursor, offsetBytes uint64) {
	const dwarf64 = 0xffffffff
	length, offsetBytes := c.uint(4), uint64(4)
	if length == dwarf64 {
		length, offsetBytes = c.uint(8), 8
	}
	start := c.pos
	c.skip(length)
	return cursor{c.section, start, c.pos}, offsetBytes
}
