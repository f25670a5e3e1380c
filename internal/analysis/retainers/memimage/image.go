// Package memimage copies the memory that a process has written, and reads the copy as words.
package memimage

import (
	"iter"
	"os"
	"sort"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// PageSize is the size of the host's pages, and so of any target's.
var PageSize = uint64(os.Getpagesize())

// Range is the addresses from Start up to, but without, End.
type Range struct{ Start, End uint64 }

// Contains reports whether addr is in the range.
func (r Range) Contains(addr uint64) bool { return r.Start <= addr && addr < r.End }

// Len is the range's size in bytes.
func (r Range) Len() uint64 { return r.End - r.Start }

// Run is a stretch of copied pages.
type Run struct {
	Start uint64
	Words []uint64
	// NonResident means that the pages are not in the process's RSS: swapped, or shared and not faulted in.
	NonResident bool

	// file, if set, is where the pages are read, at fileOffset.
	file       *os.File
	fileOffset uint64
}

func (r *Run) end() uint64 { return r.Start + 8*uint64(len(r.Words)) }

// Image is a process's memory at one moment. What was not copied reads as zero.
// Reading moves a cursor, so each goroutine needs a Reader of its own.
type Image struct {
	Mappings []proc.Mapping
	// Runs are sorted and disjoint.
	Runs []Run
	// RSS is the process's resident memory, copied or not.
	RSS uint64
	// Unreadable counts the bytes that were in use, but that the kernel would not hand over.
	Unreadable uint64
	// Skipped lists the mappings that were left out, whole or in part, though they may hold pointers.
	Skipped []Skipped

	cursor int
	// room has the Runs of a live process, and released counts the words of it that were given back.
	room     *room
	released int
}

// Reader returns the same image with another cursor.
func (im *Image) Reader() *Image {
	return &Image{Mappings: im.Mappings, Runs: im.Runs, RSS: im.RSS, Unreadable: im.Unreadable, Skipped: im.Skipped, room: im.room}
}

// Size is how many bytes were copied.
func (im *Image) Size() (bytes uint64) {
	for _, run := range im.Runs {
		bytes += run.end() - run.Start
	}
	return bytes
}

// seek returns the index of the first run that ends after addr.
func (im *Image) seek(addr uint64) int {
	if i := im.cursor; i >= len(im.Runs) || addr < im.Runs[i].Start || addr >= im.Runs[i].end() {
		im.cursor = sort.Search(len(im.Runs), func(i int) bool { return im.Runs[i].end() > addr })
	}
	return im.cursor
}

// Word returns the word that contains addr.
func (im *Image) Word(addr uint64) uint64 {
	if i := im.seek(addr); i < len(im.Runs) && addr >= im.Runs[i].Start {
		return im.Runs[i].Words[(addr-im.Runs[i].Start)/8]
	}
	return 0
}

// Uint32 returns the four bytes at addr, which is a multiple of four.
func (im *Image) Uint32(addr uint64) uint64 { return uint64(uint32(im.Word(addr) >> (addr & 4 * 8))) }

// Pieces yields the address and contents of each copied stretch of whole words in r.
func (im *Image) Pieces(r Range) iter.Seq2[uint64, []uint64] {
	return func(yield func(uint64, []uint64) bool) {
		start, end := (r.Start+7)&^7, r.End&^7
		for i := im.seek(start); i < len(im.Runs) && max(start, im.Runs[i].Start) < end; i++ {
			run := &im.Runs[i]
			from, to := max(start, run.Start), min(end, run.end())
			if from < to && !yield(from, run.Words[(from-run.Start)/8:(to-run.Start)/8]) {
				return
			}
		}
	}
}

// Words yields the address and value of each word in r that is not zero.
func (im *Image) Words(r Range) iter.Seq2[uint64, uint64] {
	return func(yield func(uint64, uint64) bool) {
		for start, words := range im.Pieces(r) {
			for i, word := range words {
				if word != 0 && !yield(start+8*uint64(i), word) {
					return
				}
			}
		}
	}
}

// Aligned is Words for the addresses that are multiples of alignment, a power of two.
func (im *Image) Aligned(r Range, alignment uint64) iter.Seq2[uint64, uint64] {
	return func(yield func(uint64, uint64) bool) {
		for start, words := range im.Pieces(r) {
			for i := -start & (alignment - 1) / 8; i < uint64(len(words)); i += alignment / 8 {
				if words[i] != 0 && !yield(start+8*i, words[i]) {
					return
				}
			}
		}
	}
}

// Resident returns how many bytes of r were copied from RAM.
func (im *Image) Resident(r Range) (bytes uint64) {
	for i := im.seek(r.Start); i < len(im.Runs) && im.Runs[i].Start < r.End; i++ {
		if run := &im.Runs[i]; !run.NonResident {
			bytes += min(r.End, run.end()) - max(r.Start, run.Start)
		}
	}
	return bytes
}

// ResidentIn is Resident for disjoint ranges.
func (im *Image) ResidentIn(ranges []Range) (bytes uint64) {
	for _, r := range ranges {
		bytes += im.Resident(r)
	}
	return bytes
}

// MappingAt returns the mapping that contains addr, or nil.
func (im *Image) MappingAt(addr uint64) *proc.Mapping {
	i := sort.Search(len(im.Mappings), func(i int) bool { return im.Mappings[i].End > addr })
	if i == len(im.Mappings) || im.Mappings[i].Start > addr {
		return nil
	}
	return &im.Mappings[i]
}

// Without returns the parts of r outside holes, which must be sorted and disjoint.
func (r Range) Without(holes []Range) []Range {
	var parts []Range
	first := sort.Search(len(holes), func(i int) bool { return holes[i].End > r.Start })
	for _, hole := range holes[first:] {
		if hole.Start >= r.End {
			break
		}
		if hole.Start > r.Start {
			parts = append(parts, Range{r.Start, hole.Start})
		}
		r.Start = hole.End
	}
	if r.Start < r.End {
		parts = append(parts, r)
	}
	return parts
}

// Covers reports whether addr is in one of ranges, which must be sorted and disjoint.
func Covers(ranges []Range, addr uint64) bool {
	i := sort.Search(len(ranges), func(i int) bool { return ranges[i].End > addr })
	return i < len(ranges) && ranges[i].Start <= addr
}

// Merge sorts ranges in place, and joins those that touch or overlap.
func Merge(ranges []Range) []Range {
	sort.Slice(ranges, func(i, j int) bool { return ranges[i].Start < ranges[j].Start })
	merged := ranges[:0]
	for _, r := range ranges {
		if last := len(merged) - 1; last >= 0 && r.Start <= merged[last].End {
			merged[last].End = max(merged[last].End, r.End)
		} else {
			merged = append(merged, r)
		}
	}
	return merged
}
