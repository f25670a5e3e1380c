package cpython

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"strings"

	"github.com/allocprof/allocprof/internal/stack/recipe"
)

// code is what a frame needs of a code object.
type code struct {
	name, file string
	firstLine  int
	lineTable  []byte
	// partial says that lineTable is only the start.
	partial bool
}

// parseCode takes the output of codeRecipe. The code is nil if that has no good description.
func parseCode(output *recipe.Output) (hash uint64, _ *code, ok bool) {
	firstLine, _ := output.Word()
	hash, _ = output.Word()
	if seen, ok := output.Word(); !ok || seen != 0 {
		return hash, nil, ok
	}
	tableBytes, _ := output.Word()
	table, _ := output.Bytes()
	name, _ := parseString(output)
	file, ok := parseString(output)
	if name == "" || !ok || len(*output) == 0 && file == "" {
		return hash, nil, ok
	}
	return hash, &code{name, file, int(int32(firstLine >> 32)), bytes.Clone(table), uint64(len(table)) < tableBytes}, true
}

// parseString returns "" for what is no str.
func parseString(output *recipe.Output) (_ string, ok bool) {
	state, _ := output.Word()
	data, ok := output.Bytes()
	width := map[uint64]int{asciiState: 1, latin1State: 1, ucs2State: 2, ucs4State: 4}[state]
	var text strings.Builder
	for ; width > 0 && len(data) >= width; data = data[width:] {
		var character [4]byte
		copy(character[:], data[:width])
		text.WriteRune(rune(binary.LittleEndian.Uint32(character[:])))
	}
	return text.String(), ok
}

// lookUp returns the code object with this hash, which is or was at address. saved is what the
// sample has of it, if anything. It is nil if the object is gone and no sample has described it.
func (r *reader) lookUp(hash, address uint64, saved *code) *code {
	if known, ok := r.codes.Get(hash); ok {
		return known
	}
	found := saved
	if saved == nil || saved.partial || saved.file == "" {
		found = cmp.Or(r.readNow(hash, address), saved)
	}
	if found != nil {
		if r.minor == 10 {
			found.name = r.qualify(found)
		}
		r.codes.Put(hash, found, 128+len(found.name)+len(found.file)+len(found.lineTable))
	}
	return found
}

// readNow reads twice, since the object may be freed between its hash and its names.
func (r *reader) readNow(hash, address uint64) *code {
	first := recipe.Run(r.readCode, r.process.Memory, address)
	output := first
	output = output.Next()
	now, read, _ := parseCode(&output)
	// BPF cannot read a page that the process has yet to touch, as in the code that 3.11 has built in.
	isSame := now == hash || r.image.has(address-r.process.Bias)
	if read == nil || !isSame || !bytes.Equal(first, recipe.Run(r.readCode, r.process.Memory, address)) {
		return nil
	}
	return read
}

// line returns that of an instruction, by its index in the bytecode, or 0 if the table does not say.
func (c *code) line(minor, index int) int {
	switch {
	case index < 0: // the frame has not started
		return c.firstLine
	case minor == 10:
		return c.lineByPairs(index)
	}
	return c.lineByLocations(index)
}

// lineByPairs reads 3.10's table, which Objects/lnotab_notes.txt describes.
func (c *code) lineByPairs(index int) int {
	const noLine = -128
	line, end := c.firstLine, 0
	for table := c.lineTable; len(table) >= 2; table = table[2:] {
		change := int(int8(table[1]))
		if change != noLine {
			line += change
		}
		if end += int(table[0]); 2*index < end {
			if change == noLine {
				return 0
			}
			return line
		}
	}
	return 0
}

// lineByLocations reads the table of 3.11 and later, which Objects/locations.md describes. Only an
// entry's first byte has the top bit set.
func (c *code) lineByLocations(index int) int {
	const oneLine, noColumns, long, none = 10, 13, 14, 15
	line, end := c.firstLine, 0
	for at, head := range c.lineTable {
		if head&0x80 == 0 {
			continue
		}
		form := int(head >> 3 & 15)
		switch {
		case form == noColumns || form == long:
			change, ok := signedVarint(c.lineTable[at+1:])
			if !ok {
				return 0
			}
			line += change
		case oneLine <= form && form < noColumns:
			line += form - oneLine
		}
		if end += int(head&7) + 1; index < end {
			if form == none {
				return 0
			}
			return line
		}
	}
	return 0
}

// signedVarint reads six bits from each byte, the lowest first. The lowest of all is the sign.
func signedVarint(data []byte) (_ int, ok bool) {
	const more, maxBytes = 0x40, 6
	var value int
	for i, b := range data[:min(len(data), maxBytes)] {
		if value |= int(b&(more-1)) << (6 * i); b&more == 0 {
			return value >> 1 * (1 - 2*(value&1)), true
		}
	}
	return 0, false
}
