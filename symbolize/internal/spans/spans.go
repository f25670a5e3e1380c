// Package spans answers "which ranges cover this address?" for tables of any size, in bounded
// memory: ranges are sorted in runs, kept in a spill arena, and searched where they lie.
package spans

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"io"
	"iter"
	"slices"
	"sort"

	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

const (
	// A record is a Span and its reach: the greatest End up to it, where a search can stop.
	recordBytes    = 32
	spansPerRun    = 64 << 10
	recordsPerRead = 32
	// maxVisited ends a search among ranges that were made to overlap.
	maxVisited = 64 << 10
)

// Span gives a value to the addresses from Start up to, but without, End.
type Span struct{ Start, End, Value uint64 }

// Table is a set of spans, which may overlap. The zero Table is empty.
type Table struct{ runs []run }

type run struct {
	records    *io.SectionReader
	start, end uint64
}

// Builder adds spans to a table.
type Builder struct {
	arena   *spill.Arena
	table   Table
	pending []Span
	err     error
}

// NewBuilder returns a builder that keeps its table in arena.
func NewBuilder(arena *spill.Arena) *Builder { return &Builder{arena: arena} }

// Add adds a span. An empty one is left out.
func (b *Builder) Add(start, end, value uint64) {
	if start >= end || b.err != nil {
		return
	}
	if b.pending = append(b.pending, Span{start, end, value}); len(b.pending) == spansPerRun {
		b.flush()
	}
}

// Table returns all that was added so far. More may be added afterwards.
func (b *Builder) Table() (Table, error) {
	b.flush()
	b.pending = nil
	if b.err != nil {
		return Table{}, b.err
	}
	return b.table, nil
}

func (b *Builder) flush() {
	if len(b.pending) == 0 {
		return
	}
	slices.SortFunc(b.pending, func(x, y Span) int { return cmp.Compare(x.Start, y.Start) })
	encoded := make([]byte, 0, len(b.pending)*recordBytes)
	var reach uint64
	for _, span := range b.pending {
		reach = max(reach, span.End)
		for _, word := range [...]uint64{span.Start, span.End, span.Value, reach} {
			encoded = binary.LittleEndian.AppendUint64(encoded, word)
		}
	}
	var records *io.SectionReader
	if records, b.err = b.arena.Keep(bytes.NewReader(encoded), int64(len(encoded))); b.err == nil {
		b.table.runs = append(b.table.runs, run{records, b.pending[0].Start, reach})
	}
	b.pending = b.pending[:0]
}

// Covering yields the spans that cover addr, in no particular order.
func (t Table) Covering(addr uint64) iter.Seq[Span] {
	return func(yield func(Span) bool) {
		buffer := make([]byte, recordsPerRead*recordBytes)
		budget := maxVisited
		for _, r := range slices.Backward(t.runs) {
			if r.start <= addr && addr < r.end && !r.search(addr, buffer, &budget, yield) {
				return
			}
		}
	}
}

// Innermost returns the covering span that starts last.
func (t Table) Innermost(addr uint64) (best Span, ok bool) {
	for span := range t.Covering(addr) {
		if !ok || span.Start > best.Start || span.Start == best.Start && span.Value < best.Value {
			best, ok = span, true
		}
	}
	return best, ok
}

func (r run) search(addr uint64, buffer []byte, budget *int, yield func(Span) bool) (more bool) {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(buffer[8*i:]) }
	end := sort.Search(int(r.records.Size()/recordBytes), func(i int) bool {
		_, err := r.records.ReadAt(buffer[:8], int64(i)*recordBytes)
		return err != nil || word(0) > addr
	})
	for ; end > 0; end -= recordsPerRead {
		count := min(end, recordsPerRead)
		if _, err := r.records.ReadAt(buffer[:count*recordBytes], int64(end-count)*recordBytes); err != nil {
			return false
		}
		for i := 4 * (count - 1); i >= 0; i -= 4 {
			span, reach := Span{word(i), word(i + 1), word(i + 2)}, word(i+3)
			if reach <= addr {
				return true
			}
			if *budget--; *budget < 0 || addr < span.End && !yield(span) {
				return false
			}
		}
	}
	return true
}
