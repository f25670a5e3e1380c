package objfile

import (
	"cmp"
	"debug/elf"
	"encoding/binary"
	"slices"
	"sort"
	"sync"
)

const (
	// An attach waits for this search, so it reads less than the symbolizer would.
	maxChecksumBytes = 256 << 20
	maxEHFrameBytes  = 64 << 20
)

// debugSymbols is the search for a stripped file's .symtab, which is made once.
type debugSymbols struct {
	once sync.Once
	file *File
}

func (d *debugSymbols) close() {
	if d == nil {
		return
	}
	d.once.Do(func() {})
	if d.file != nil {
		d.file.Close()
	}
}

// SymbolFile returns the file that holds f's .symtab: f itself, unless it is stripped and a debug
// file on this machine agrees with it. Only symbols may be read from the result, which f owns.
func (f *File) SymbolFile() *File {
	if f.debug == nil || f.ELF.SectionByType(elf.SHT_SYMTAB) != nil {
		return f
	}
	f.debug.once.Do(func() { f.debug.file = f.findSymbolFile() })
	return cmp.Or(f.debug.file, f)
}

// WithoutDebugFile returns a view of f that has only its own symbols. It is not to be closed.
func (f *File) WithoutDebugFile() *File {
	bare := *f
	bare.debug = nil
	return &bare
}

// findSymbolFile passes over the files that it cannot use. The symbolizer reports them.
func (f *File) findSymbolFile() *File {
	budget := int64(maxChecksumBytes)
	paths := f.DebugPaths(f.Path)
	for _, open := range DebugRoots(f.Root) {
		for _, name := range paths {
			handle, err := open(name)
			if err != nil {
				continue
			}
			candidate, err := New(handle, name)
			if err != nil {
				continue
			}
			if candidate.Describes(f, &budget) && candidate.checkFunctions(f) {
				return candidate
			}
			candidate.Close()
		}
	}
	return nil
}

// checkFunctions compares the functions of the debug file f with the unwind information of the
// mapped file, since a build ID is only a claim, and a probe within an instruction is fatal. A
// function that begins inside another is hidden. Assembly has a few such; a stale file has many.
func (f *File) checkFunctions(mapped *File) bool {
	const maxMisplaced = 4096
	table, err := f.SymbolTable(elf.SHT_SYMTAB)
	if table == nil || err != nil {
		return false
	}
	ranges, misplaced, functions := mapped.unwindRanges(), map[uint64]bool{}, 0
	for _, symbol := range table.Unnamed() {
		if !symbol.Defined || symbol.Type != elf.STT_FUNC {
			continue
		}
		functions++
		at := sort.Search(len(ranges), func(i int) bool { return ranges[i].offset > symbol.Addr }) - 1
		inside := at >= 0 && symbol.Addr != ranges[at].offset && symbol.Addr-ranges[at].offset < ranges[at].size
		if inside || !mapped.isCode(extent{symbol.Addr, symbol.Size}) {
			misplaced[symbol.Addr] = true
		}
		if len(misplaced) > maxMisplaced {
			return false
		}
	}
	f.misplaced = misplaced
	return len(misplaced) <= functions/32
}

func (f *File) isCode(addresses extent) bool {
	p := f.segment(addresses.offset)
	return p != nil && p.Flags&elf.PF_X != 0 && addresses.size <= p.Filesz-(addresses.offset-p.Vaddr)
}

// unwindRanges returns the addresses that the FDEs in .eh_frame cover, sorted. It knows only the
// encoding that compilers use by default, 32 bits relative to the field, and drops what makes no
// sense in it.
func (f *File) unwindRanges() (ranges []extent) {
	section := f.ELF.Section(".eh_frame")
	if section == nil {
		return nil
	}
	data := f.ReadAddr(section.Addr, min(section.Size, maxEHFrameBytes))
	for at := uint64(0); at+16 <= uint64(len(data)); at += 4 + word32(data[at:]) {
		start := section.Addr + at + 8 + uint64(int32(binary.LittleEndian.Uint32(data[at+8:])))
		isFDE := word32(data[at:]) >= 12 && word32(data[at+4:]) != 0
		if covered := (extent{start, word32(data[at+12:])}); isFDE && f.isCode(covered) {
			ranges = append(ranges, covered)
		}
	}
	slices.SortFunc(ranges, func(a, b extent) int { return cmp.Compare(a.offset, b.offset) })
	return ranges
}
