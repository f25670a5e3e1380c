// Package cfi reads DWARF call frame information from .eh_frame and .debug_frame, and applies its
// rules to a stack. The input is untrusted: whatever is malformed or over a limit is "not found".
package cfi

import (
	"cmp"
	"debug/elf"
	"io"
	"slices"
	"sort"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

const (
	maxScannedEntries  = 1 << 20 // of a section that has no search table
	maxScannedCIEs     = 1 << 16
	maxScannedBytes    = 256 << 20
	maxCompressedBytes = 32 << 20 // of a .debug_frame that must be unpacked into memory
	scanWindowBytes    = 64 << 10
)

// Index finds the FDEs of one file. It reads nothing until it is asked.
type Index struct {
	sources [2]func() *directory
}

// directory lists a section's FDEs by the address at which they start.
type directory struct {
	section
	count int
	get   func(i int) listing
}

type listing struct{ start, at uint64 }

// NewIndex returns the index of f, which must stay open.
func NewIndex(f *objfile.File) *Index {
	return &Index{[...]func() *directory{
		sync.OnceValue(func() *directory { return ehFrame(f) }),
		sync.OnceValue(func() *directory { return debugFrame(f) }),
	}}
}

// Find returns the FDE that covers a link-time address.
func (x *Index) Find(addr uint64) (FDE, bool) {
	for _, source := range x.sources {
		if fde, ok := source().find(addr); ok {
			return fde, true
		}
	}
	return FDE{}, false
}

func (d *directory) find(addr uint64) (FDE, bool) {
	if d == nil {
		return FDE{}, false
	}
	after := sort.Search(d.count, func(i int) bool { return d.get(i).start > addr })
	if after == 0 {
		return FDE{}, false
	}
	fde, ok := d.fde(d.get(after - 1).at)
	return fde, ok && fde.Start <= addr && addr < fde.End
}

func ehFrame(f *objfile.File) *directory {
	frames := section{read: f.ReadAddr}
	for _, p := range f.ELF.Progs {
		if p.Type == elf.PT_GNU_EH_FRAME {
			if d := searchTable(frames, p.Vaddr, min(p.Filesz, uint64(f.Size))); d != nil {
				return d
			}
			break
		}
	}
	if s := f.ELF.Section(".eh_frame"); s != nil {
		return scan(frames, s.Addr, s.Size)
	}
	return nil
}

// searchTable uses the sorted table of .eh_frame_hdr where it lies, in the file.
func searchTable(frames section, addr, size uint64) *directory {
	const maxHeaderBytes, rowBytes = 24, 8
	r := reader{data: frames.read(addr, maxHeaderBytes), addr: addr}
	version, framesEncoding, countEncoding, rowEncoding := r.byte(), r.byte(), r.byte(), r.byte()
	r.pointer(framesEncoding & encodingFormat)
	count, rows := r.pointer(countEncoding), r.addr
	if r.failed || version != 1 || rowEncoding != encodingDataRel|encodingInt32 || count == 0 || count > size/rowBytes {
		return nil
	}
	return &directory{frames, int(count), func(i int) listing {
		row := reader{data: frames.read(rows+uint64(i)*rowBytes, rowBytes)}
		return listing{addr + uint64(row.int(4)), addr + uint64(row.int(4))}
	}}
}

func debugFrame(f *objfile.File) *directory {
	s := cmp.Or(f.ELF.Section(".debug_frame"), f.ELF.Section(".zdebug_frame"))
	if s == nil || s.Type == elf.SHT_NOBITS {
		return nil
	}
	if s.Flags&elf.SHF_COMPRESSED == 0 && s.Name == ".debug_frame" {
		return scan(section{debug: true, read: func(at, limit uint64) []byte {
			data := make([]byte, limit)
			n, _ := s.ReadAt(data, int64(at)) // an entry that is cut short is not found
			return data[:n]
		}}, 0, s.Size)
	}
	// What was unpacked before an error or the limit is still good.
	data, _ := io.ReadAll(io.LimitReader(s.Open(), maxCompressedBytes))
	return scan(section{debug: true, read: inMemory(data)}, 0, uint64(len(data)))
}

func inMemory(data []byte) func(at, limit uint64) []byte {
	return func(at, limit uint64) []byte {
		rest := data[min(at, uint64(len(data))):]
		return rest[:min(limit, uint64(len(rest)))]
	}
}

// scan reads a section from end to end to list its FDEs.
func scan(s section, start, size uint64) *directory {
	var (
		listings []listing
		window   []byte
		windowAt uint64
		cies     = map[uint64]cie{}
	)
	buffered := section{debug: s.debug, read: func(at, limit uint64) []byte {
		if at < windowAt || at-windowAt+limit > uint64(len(window)) {
			window, windowAt = s.read(at, max(limit, scanWindowBytes)), at
		}
		return inMemory(window)(at-windowAt, limit)
	}}
	for at, n := start, 0; at-start < min(size, maxScannedBytes) && n < maxScannedEntries; n++ {
		e, ok := buffered.entry(at)
		if !ok {
			break
		}
		if e.isCIE {
			if c, ok := e.cie(); ok && len(cies) < maxScannedCIEs {
				c.program = reader{} // it would keep the window alive
				cies[at] = c
			}
		} else if c, ok := cies[e.cieAt]; ok {
			if fde, ok := c.fde(e.body); ok {
				listings = append(listings, listing{fde.Start, at})
			}
		}
		at = e.next
	}
	slices.SortFunc(listings, func(a, b listing) int { return cmp.Compare(a.start, b.start) })
	return &directory{s, len(listings), func(i int) listing { return listings[i] }}
}
