package objfile

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"iter"
)

const (
	maxSymbols     = 8 << 20
	symbolsPerRead = 4096
	maxNameBytes   = 16 << 10
	// A string table up to wholeStringBytes is read at once; a larger one, a window at a time.
	wholeStringBytes  = 4 << 20
	stringWindowBytes = 1 << 10
)

// Symbol is an entry of .symtab or .dynsym.
type Symbol struct {
	// Name is valid only until the iteration goes on.
	Name       []byte
	Addr, Size uint64
	Type       elf.SymType
	Binding    elf.SymBind
	Defined    bool
}

// Symbols yields the entries of the table of the given type, SHT_SYMTAB or SHT_DYNSYM, in order
// from index 0. A table that is absent, malformed or over the limits yields nothing. A
// stripped file's SHT_SYMTAB is that of its debug file: see SymbolFile.
func (f *File) Symbols(kind elf.SectionType) iter.Seq[Symbol] {
	return func(yield func(Symbol) bool) {
		f := f
		if kind == elf.SHT_SYMTAB {
			f = f.SymbolFile()
		}
		table, _ := f.SymbolTable(kind) // the symbolizer reports a bad table
		if table == nil {
			return
		}
		names := nameReader{file: f, table: table.names}
		if table.names.size <= wholeStringBytes {
			names.window = f.read(table.names.offset, table.names.size)
		}
		for entry := range table.rawEntries() {
			symbol := table.decode(entry)
			symbol.Name = names.of(entry)
			if !yield(symbol) {
				return
			}
		}
	}
}

// Functions yields the functions that either table defines; most come twice.
func (f *File) Functions() iter.Seq[Symbol] {
	return func(yield func(Symbol) bool) {
		for _, kind := range []elf.SectionType{elf.SHT_DYNSYM, elf.SHT_SYMTAB} {
			for symbol := range f.Symbols(kind) {
				if symbol.Defined && symbol.Type == elf.STT_FUNC && !yield(symbol) {
					return
				}
			}
		}
	}
}

// SymbolTable reads symbols by index, for those who need few of the names.
type SymbolTable struct {
	file           *File
	entries, names extent
}

type extent struct{ offset, size uint64 }

func (f *File) holds(e extent) bool {
	return e.offset <= uint64(f.Size) && e.size <= uint64(f.Size)-e.offset
}

// SymbolTable returns the file's own table of the given type, SHT_SYMTAB or SHT_DYNSYM; nil if there is none.
func (f *File) SymbolTable(kind elf.SectionType) (*SymbolTable, error) {
	table, err := f.sectionSymbols(kind)
	if table == nil && kind == elf.SHT_DYNSYM {
		if table := f.dynamicSymbols(); table != nil && table.check() == nil {
			return table, nil
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read the symbols of %s: %w", f.Path, err)
	}
	return table, nil
}

func (f *File) sectionSymbols(kind elf.SectionType) (*SymbolTable, error) {
	entries := f.ELF.SectionByType(kind)
	if entries == nil {
		return nil, nil
	}
	if int(entries.Link) >= len(f.ELF.Sections) || f.ELF.Sections[entries.Link].Type != elf.SHT_STRTAB {
		return nil, fmt.Errorf("%s has no string table", kind)
	}
	names := f.ELF.Sections[entries.Link]
	table := &SymbolTable{f, extent{entries.Offset, entries.FileSize}, extent{names.Offset, names.FileSize}}
	if err := table.check(); err != nil {
		return nil, err
	}
	return table, nil
}

func (t *SymbolTable) check() error {
	if count := t.entries.size / elf.Sym64Size; count > maxSymbols {
		return fmt.Errorf("%d symbols are over the limit of %d", count, maxSymbols)
	}
	if !t.file.holds(t.entries) || !t.file.holds(t.names) {
		return errTruncated
	}
	return nil
}

// Unnamed yields every symbol with its index, and without its name.
func (t *SymbolTable) Unnamed() iter.Seq2[uint64, Symbol] {
	return func(yield func(uint64, Symbol) bool) {
		var index uint64
		for entry := range t.rawEntries() {
			if !yield(index, t.decode(entry)) {
				return
			}
			index++
		}
	}
}

// At returns one symbol, or the zero Symbol if it cannot be read.
func (t *SymbolTable) At(index uint64) Symbol {
	if index >= t.entries.size/elf.Sym64Size {
		return Symbol{}
	}
	entry := t.file.read(t.entries.offset+index*elf.Sym64Size, elf.Sym64Size)
	if len(entry) < elf.Sym64Size {
		return Symbol{}
	}
	symbol, names := t.decode(entry), nameReader{file: t.file, table: t.names}
	symbol.Name = names.of(entry)
	return symbol
}

func (t *SymbolTable) rawEntries() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		buffer := make([]byte, min(t.entries.size, symbolsPerRead*elf.Sym64Size))
		for at := uint64(0); at < t.entries.size; at += uint64(len(buffer)) {
			n, err := t.file.ReadAt(buffer[:min(t.entries.size-at, uint64(len(buffer)))], int64(t.entries.offset+at))
			for entries := buffer[:n]; len(entries) >= elf.Sym64Size; entries = entries[elf.Sym64Size:] {
				if !yield(entries) {
					return
				}
			}
			if err != nil {
				return
			}
		}
	}
}

func (t *SymbolTable) decode(entry []byte) Symbol {
	symbol := Symbol{
		Type:    elf.ST_TYPE(entry[4]),
		Binding: elf.ST_BIND(entry[4]),
		Defined: elf.SectionIndex(binary.LittleEndian.Uint16(entry[6:])) != elf.SHN_UNDEF,
		Addr:    binary.LittleEndian.Uint64(entry[8:]),
		Size:    binary.LittleEndian.Uint64(entry[16:]),
	}
	if t.file.misplaced != nil && t.file.misplaced[symbol.Addr] {
		symbol.Defined = false
	}
	return symbol
}

// nameReader reads a string table through one window.
type nameReader struct {
	file     *File
	table    extent
	window   []byte
	windowAt uint64
}

// of returns the name of a symbol's entry, cut to maxNameBytes; nothing if the file ends within it.
func (r *nameReader) of(entry []byte) []byte {
	at := uint64(binary.LittleEndian.Uint32(entry))
	if at >= r.table.size {
		return nil
	}
	name, ok := r.inWindow(at)
	for size := uint64(stringWindowBytes); !ok && size <= maxNameBytes; size *= 4 {
		if uint64(cap(r.window)) < size {
			r.window = make([]byte, size)
		}
		n, _ := r.file.ReadAt(r.window[:min(size, r.table.size-at)], int64(r.table.offset+at))
		r.window, r.windowAt = r.window[:n], at
		name, ok = r.inWindow(at)
	}
	return name
}

func (r *nameReader) inWindow(at uint64) ([]byte, bool) {
	if at-r.windowAt >= uint64(len(r.window)) {
		return nil, false
	}
	rest := r.window[at-r.windowAt:]
	name, _, ended := bytes.Cut(rest[:min(len(rest), maxNameBytes)], []byte{0})
	if !ended && len(name) < maxNameBytes {
		return nil, false
	}
	return name, true
}
