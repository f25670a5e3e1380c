// Package objfile reads ELF files that belong to other people: every read is bounded, and a
// malformed file gives an error, never a panic.
package objfile

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
)

// ErrClass is returned for an ELF file that is not 64-bit and little-endian.
var ErrClass = errors.New("not a 64-bit little-endian ELF file")

const (
	maxNoteBytes   = 1 << 20
	noteGNUBuildID = 3
)

// File is an open ELF file. It is safe for concurrent use.
type File struct {
	// ELF holds the parsed headers. Read contents through File's own methods, which are bounded.
	ELF *elf.File
	// Path is the name by which the target knows the file.
	Path    string
	BuildID string
	// ID is the build ID, or a hash of the contents where there is none. Different files can have
	// the same: see Fingerprint.
	ID   string
	Size int64
	// Damage says why the section headers are unusable, if they are. The file then has no
	// sections, but keeps its segments, its build ID and its dynamic symbols.
	Damage error

	// Root opens files in the target's root, where a debug file is looked for before the host's.
	// It may be nil. Set it before any symbol is read.
	Root Opener

	contents io.ReaderAt
	debug    *debugSymbols // nil if only the file's own symbols count
	// misplaced is set in a debug file: the addresses at which its functions cannot begin.
	misplaced map[uint64]bool
}

// Open opens the ELF file at a trusted path.
func Open(path string) (*File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	return New(f, path)
}

// New takes over f, which the target knows as path. On error f is closed.
func New(f *os.File, path string) (*File, error) {
	contents, err := newGuardedFile(f)
	var file *File
	if err == nil {
		file, err = Parse(contents, int64(contents.opened.size), path)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	contents.endsSuffice = contents.endsSuffice || file.BuildID != ""
	file.debug = &debugSymbols{}
	return file, nil
}

// Parse reads the headers of the ELF image in contents.
func Parse(contents io.ReaderAt, size int64, path string) (*File, error) {
	parsed, damage, err := parseHeaders(io.NewSectionReader(contents, 0, size))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	file := &File{ELF: parsed, Path: path, Size: size, contents: contents}
	if damage != nil {
		file.Damage = fmt.Errorf("read the section headers of %s: %w", path, damage)
	}
	file.BuildID = file.buildID()
	if file.ID = file.BuildID; file.ID == "" {
		file.ID = file.contentHash()
	}
	return file, nil
}

// OS returns the open file, or nil for an image that is only in memory.
func (f *File) OS() *os.File {
	if guarded, ok := f.contents.(*guardedFile); ok {
		return guarded.file
	}
	return nil
}

// Close releases the file. Later reads fail.
func (f *File) Close() error {
	f.debug.close()
	if file := f.OS(); file != nil {
		return file.Close()
	}
	return nil
}

// ReadAt reads raw bytes by file offset.
func (f *File) ReadAt(p []byte, offset int64) (int, error) { return f.contents.ReadAt(p, offset) }

// Addr turns a file offset into the address that the file was linked for.
func (f *File) Addr(offset uint64) (uint64, bool) {
	for _, p := range f.ELF.Progs {
		if p.Type == elf.PT_LOAD && offset-p.Off < p.Filesz {
			return offset - p.Off + p.Vaddr, true
		}
	}
	return 0, false
}

// Bias returns what to add to link-time addresses, given an executable mapping of the file.
func (f *File) Bias(start, end, offset uint64) (uint64, bool) {
	for _, p := range f.ELF.Progs {
		if p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 && p.Off < offset+end-start && offset < p.Off+p.Filesz {
			return start - offset + p.Off - p.Vaddr, true
		}
	}
	return 0, false
}

// Offset turns a link-time address into a file offset.
func (f *File) Offset(addr uint64) (uint64, bool) {
	if p := f.segment(addr); p != nil {
		return addr - p.Vaddr + p.Off, true
	}
	return 0, false
}

func (f *File) segment(addr uint64) *elf.Prog {
	for _, p := range f.ELF.Progs {
		if p.Type == elf.PT_LOAD && addr-p.Vaddr < p.Filesz {
			return p
		}
	}
	return nil
}

// ReadAddr returns up to limit bytes at a link-time address; fewer where the segment or file ends.
func (f *File) ReadAddr(addr, limit uint64) []byte {
	p := f.segment(addr)
	if p == nil {
		return nil
	}
	return f.read(addr-p.Vaddr+p.Off, min(limit, p.Filesz-(addr-p.Vaddr)))
}

// read returns less than length after an error, which every caller takes for a truncated file.
func (f *File) read(offset, length uint64) []byte {
	if offset >= uint64(f.Size) {
		return nil
	}
	data := make([]byte, min(length, uint64(f.Size)-offset))
	n, _ := f.contents.ReadAt(data, int64(offset))
	return data[:n]
}

// Section returns a section's contents, decompressed; nil if there is no such section.
func (f *File) Section(name string, limit uint64) (data []byte, err error) {
	section := f.ELF.Section(name)
	if section == nil || section.Type == elf.SHT_NOBITS {
		return nil, nil
	}
	if section.Size > limit {
		return nil, fmt.Errorf("read %s of %s: %d bytes is over the limit of %d", name, f.Path, section.Size, limit)
	}
	if data, err = io.ReadAll(io.LimitReader(section.Open(), int64(section.Size))); err != nil {
		return nil, fmt.Errorf("read %s of %s: %w", name, f.Path, err)
	}
	return data, nil
}

// Note is one ELF note.
type Note struct {
	Owner string
	Type  uint32
	Desc  []byte
}

// Notes yields the notes in the contents of a note section or segment.
func Notes(data []byte) iter.Seq[Note] {
	padded := func(n uint64) uint64 { return (n + 3) &^ 3 }
	return func(yield func(Note) bool) {
		for len(data) >= 12 {
			ownerSize := uint64(binary.LittleEndian.Uint32(data))
			descSize := uint64(binary.LittleEndian.Uint32(data[4:]))
			descAt := 12 + padded(ownerSize)
			if descAt+descSize > uint64(len(data)) {
				return
			}
			owner := string(bytes.TrimRight(data[12:12+ownerSize], "\x00"))
			if !yield(Note{owner, binary.LittleEndian.Uint32(data[8:]), data[descAt : descAt+descSize]}) {
				return
			}
			data = data[min(descAt+padded(descSize), uint64(len(data))):]
		}
	}
}

func (f *File) buildID() string {
	find := func(data []byte) string {
		for note := range Notes(data) {
			if note.Owner == "GNU" && note.Type == noteGNUBuildID && len(note.Desc) >= 2 && len(note.Desc) <= 64 {
				return hex.EncodeToString(note.Desc)
			}
		}
		return ""
	}
	section, _ := f.Section(".note.gnu.build-id", maxNoteBytes) // the segments hold it too
	id := find(section)
	for _, p := range f.ELF.Progs[:min(len(f.ELF.Progs), 64)] {
		if id == "" && p.Type == elf.PT_NOTE {
			id = find(f.read(p.Off, min(p.Filesz, maxNoteBytes)))
		}
	}
	return id
}
