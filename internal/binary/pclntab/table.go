// Package pclntab reads the table of functions that Go 1.18 and later keep in every program, stripped
// or not: names, lines, inlined calls and frame sizes. debug/gosym has neither of the last two, and
// holds the whole table in memory. The file is untrusted: whatever is malformed is "not found".
package pclntab

import (
	"bufio"
	"cmp"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

const (
	magic118, magic120 = 0xfffffff0, 0xfffffff1

	maxDataBytes       = 32 << 20 // that are searched for the runtime's moduledata
	maxRelocationBytes = 256 << 20
	maxCandidates      = 64
)

// Positions of the words of runtime.moduledata. A slice takes three.
const (
	wordHeader, wordNames, wordUnits, wordFiles, wordValues, wordFunctions, wordIndex = 0, 1, 4, 7, 10, 13, 16
	wordMaxPC, wordText                                                               = 21, 22
	minModuleWords                                                                    = 41
)

var errNoTable = errors.New("its table of functions was not found, or is from before Go 1.18")

// Table is the Go functions of one file, by link-time address. It is safe for concurrent use.
type Table struct {
	file *objfile.File
	// The addresses of its parts.
	names, units, files, values, functions, index, funcdata uint64
	count                                                   int
	text, end                                               uint64
	quantum                                                 uint64 // the unit of distances in code
	before120                                               bool
	layoutErr                                               error
}

// Open returns the table of a file that must stay open. It is quick to return nil and nil for one without Go code.
func Open(file *objfile.File) (*Table, error) {
	data := cmp.Or(file.ELF.Section(".go.module"), file.ELF.Section(".noptrdata"))
	if data == nil || data.Type == elf.SHT_NOBITS {
		return nil, nil
	}
	words, candidates := relocated(file, data), 0
	for ; len(words) >= minModuleWords && candidates < maxCandidates; words = words[1:] {
		if !looksLikeModule(words) {
			continue
		}
		if t := newTable(file, words); t != nil {
			return t, nil
		}
		candidates++
	}
	return nil, fmt.Errorf("read the Go code of %s: %w", file.Path, errNoTable)
}

// relocated returns a section's words. Some linkers leave its pointers to the dynamic loader.
func relocated(file *objfile.File, section *elf.Section) []uint64 {
	data := file.ReadAddr(section.Addr, min(section.Size, maxDataBytes))
	words := make([]uint64, len(data)/8)
	for i := range words {
		words[i] = binary.LittleEndian.Uint64(data[8*i:])
	}
	budget := uint64(maxRelocationBytes)
	for _, s := range file.ELF.Sections {
		if s.Type != elf.SHT_RELA || s.Flags&elf.SHF_ALLOC == 0 || s.FileSize > budget {
			continue
		}
		budget -= s.FileSize
		entries := bufio.NewReaderSize(io.NewSectionReader(file, int64(s.Offset), int64(s.FileSize)), 64<<10)
		for entry := make([]byte, 24); ; {
			if _, err := io.ReadFull(entries, entry); err != nil {
				break
			}
			at, kind := (binary.LittleEndian.Uint64(entry)-section.Addr)/8, binary.LittleEndian.Uint64(entry[8:])
			if at < uint64(len(words)) && (kind == uint64(elf.R_X86_64_RELATIVE) || kind == uint64(elf.R_AARCH64_RELATIVE)) {
				words[at] = binary.LittleEndian.Uint64(entry[16:])
			}
		}
	}
	return words
}

func looksLikeModule(words []uint64) bool {
	for slice := wordNames; slice <= wordIndex; slice += 3 {
		if words[slice] <= words[wordHeader] || words[slice+1] == 0 || words[slice+1] != words[slice+2] {
			return false
		}
	}
	return true
}

func newTable(file *objfile.File, words []uint64) *Table {
	header := file.ReadAddr(words[wordHeader], 8)
	if len(header) < 8 || words[wordIndex+1] > uint64(file.Size)/8 {
		return nil
	}
	t := &Table{
		file: file, names: words[wordNames], units: words[wordUnits], files: words[wordFiles], values: words[wordValues],
		functions: words[wordFunctions], index: words[wordIndex], count: int(words[wordIndex+1]) - 1,
		text: words[wordText], end: words[wordMaxPC], quantum: uint64(header[6]),
	}
	switch binary.LittleEndian.Uint32(header) {
	case magic118:
		t.before120 = true
	case magic120:
	default:
		return nil
	}
	// Where a linker has spread the code over several sections, offsets are not distances.
	if end := t.entry(t.count); end > t.end || t.end-end > 1 {
		return nil
	}
	t.selectLayout(words)
	return t
}

func (t *Table) uint32(addr uint64) (value uint32, ok bool) {
	if data := t.file.ReadAddr(addr, 4); len(data) == 4 {
		return binary.LittleEndian.Uint32(data), true
	}
	return 0, false
}

func (t *Table) entry(function int) uint64 {
	offset, _ := t.uint32(t.index + 8*uint64(function))
	return t.text + uint64(offset)
}
