package unwind

import (
	"debug/elf"
	"sync"
	"sync/atomic"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/pclntab"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/internal/stack/unwind/flow"
)

// Table gives the unwinding rules of one file. It is used by one goroutine at a time.
type Table struct {
	file  *objfile.File
	index *cfi.Index
	// goFunctions returns nil unless the file has Go code.
	goFunctions func() *pclntab.Table
	// id stands for the table in an Unwinder's cache, which must not keep it alive.
	id uint64
}

var lastTableID atomic.Uint64

// NewTable returns the table of f, which must stay open. It reads nothing until it is used.
func NewTable(f *objfile.File) *Table {
	goFunctions := sync.OnceValue(func() *pclntab.Table {
		table, _ := pclntab.Open(f) // the other sources remain
		return table
	})
	return &Table{file: f, index: cfi.NewIndex(f), goFunctions: goFunctions, id: lastTableID.Add(1)}
}

// Function returns the bounds of the FDE that covers a link-time address.
func (t *Table) Function(addr uint64) (start, end uint64, ok bool) {
	fde, ok := t.index.Find(addr)
	if !ok {
		return 0, 0, false
	}
	return fde.Start, fde.End, true
}

// code returns the segment that holds a file offset; an empty one if there is none.
func (t *Table) code(arch *flow.Arch, offset uint64) *flow.Code {
	code := &flow.Code{Arch: arch, File: t.file}
	for _, p := range t.file.ELF.Progs {
		if p.Type == elf.PT_LOAD && offset-p.Off < p.Filesz {
			code.Start, code.End = p.Off, min(p.Off+p.Filesz, uint64(t.file.Size))
			break
		}
	}
	return code
}
