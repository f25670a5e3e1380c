package codemap

import (
	"debug/elf"
	"io"
	"os"
	"slices"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// Some programs replace their text with a copy in anonymous memory, to get huge pages. This file
// tells such a copy from generated code that lies where an unloaded library was.

// copiesIn returns the parts of originals that the anonymous mapping m holds a copy of.
func (s *Space) copiesIn(m proc.Mapping, originals []Region) (copies []Region) {
	for _, r := range originals {
		if r.Object == nil || r.End <= m.Start || m.End <= r.Start {
			continue
		}
		start := max(r.Start, m.Start)
		r.Start, r.End, r.Offset, r.Copied = start, min(r.End, m.End), r.Offset+start-r.Start, true
		if s.holdsCopy(r) {
			copies = append(copies, r)
		}
	}
	return copies
}

// holdsCopy compares the memory. Where that is not filled yet, or gone, it checks whether the file
// is still loaded: nothing else belongs between a loaded file's segments.
func (s *Space) holdsCopy(r Region) bool {
	if s.process == nil {
		return r.Object.isProgram
	}
	if memory, err := s.process.OpenFile("mem", os.O_RDONLY); err == nil {
		defer memory.Close()
		if same, known := compareText(memory, r); known {
			return same
		}
	}
	if r.Object.isProgram {
		return true
	}
	mappings, err := s.process.Maps()
	return err == nil && slices.ContainsFunc(mappings, func(m proc.Mapping) bool {
		return m.Inode == r.Inode && slices.ContainsFunc(textOf(r.Object, m), func(text Region) bool {
			return text.Start-text.Offset == r.Start-r.Offset
		})
	})
}

// compareText compares samples of a region with its file. A few bytes may differ, as breakpoints
// and hooks make them. Zeros in memory say nothing, since the copy may be under way.
func compareText(memory io.ReaderAt, r Region) (same, known bool) {
	const samples, sampleBytes = 16, 512
	var inFile, inMemory [sampleBytes]byte
	var expected, present, different int
	size := r.End - r.Start
	for at := uint64(0); at < size; at += max(size/samples, sampleBytes) {
		// A short read leaves fewer bytes to compare, and too few prove nothing.
		n, _ := r.Object.ReadAt(inFile[:min(sampleBytes, size-at)], int64(r.Offset+at))
		n, _ = memory.ReadAt(inMemory[:n], int64(r.Start+at))
		for i, got := range inMemory[:n] {
			if inFile[i] != 0 {
				expected++
			}
			if got != 0 {
				present++
			}
			if got != 0 && got != inFile[i] {
				different++
			}
		}
	}
	if different > present/4 {
		return false, true
	}
	return true, present > expected/2
}

// textBeside returns the text of the files that are mapped on either side of mappings[at], as the
// loader placed it. After a move that we did not see, their other segments are all that is left.
func (s *Space) textBeside(mappings []proc.Mapping, at int) (text []Region) {
	const maxPieces = 8 // of one copy
	for _, step := range []int{-1, 1} {
		for i, n := at+step, 0; i >= 0 && i < len(mappings) && n < maxPieces; i, n = i+step, n+1 {
			m := mappings[i]
			if m.Exec && isAnonymous(m) {
				continue
			}
			if !m.Shared && !isAnonymous(m) {
				// It may well be a file of data, which is not an error.
				if object, err := s.objectOf(m); err == nil {
					text = append(text, textOf(object, m)...)
				}
			}
			break
		}
	}
	return text
}

// textOf returns where an object's executable segments lie, if m is one of its segments. Two
// segments can share a page of the file, so there may be more than one answer.
func textOf(object *Object, m proc.Mapping) (text []Region) {
	const maxSegments = 32
	page := uint64(os.Getpagesize())
	segments := object.ELF.Progs[:min(len(object.ELF.Progs), maxSegments)]
	for _, mapped := range segments {
		if mapped.Type != elf.PT_LOAD || m.Offset < mapped.Off&^(page-1) || m.Offset >= mapped.Off+mapped.Filesz {
			continue
		}
		bias := m.Start - m.Offset + mapped.Off - mapped.Vaddr
		for _, p := range segments {
			r := Region{Mapping: m, Object: object, code: object.code}
			r.Start, r.End = (bias+p.Vaddr)&^(page-1), (bias+p.Vaddr+p.Filesz+page-1)&^(page-1)
			r.Offset, r.Read, r.Write, r.Exec = p.Off&^(page-1), true, false, true
			if p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 && r.Start < r.End {
				text = append(text, r)
			}
		}
	}
	return text
}
