package unwind

import (
	"github.com/allocprof/allocprof/internal/binary/pclntab"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/internal/stack/unwind/flow"
)

// fromGo uses Go's own table. Unlike its .debug_frame, that survives stripping, and says which
// functions switch stacks.
func (m *machine) fromGo(s *callSite, table *Table, offset uint64, atReturn bool) bool {
	addr, inFile := table.file.Addr(offset)
	f, ok := table.goFunctions().Find(addr)
	if !inFile || !ok {
		return false
	}
	if atReturn {
		addr++ // the runtime also makes calls up, before any instruction
	}
	size, known := f.FrameSize(addr)
	switch {
	case f.IsOutermost():
		s.method, s.returnable = outermost, true
	case f.SetsSP() || !known || m.Arch == flow.ARM64 && hasOwnLayout(f):
		s.method = byNothing
	default:
		s.row = GoRow(m.Arch, size)
	}
	return true
}

// hasOwnLayout reports whether a function is one of those that, on arm64, have more than their
// frame size between them and their caller, or their return address in another place.
func hasOwnLayout(f pclntab.Func) bool {
	name := f.Name()
	return name == "crosscall2" || name == "runtime.asyncPreempt" || name == "runtime.sigpanic"
}

// GoRow returns the rules for a Go function that has moved the stack pointer by size.
func GoRow(arch *flow.Arch, size int32) cfi.Row {
	const linkRegister = 30
	row := cfi.Row{CFA: cfi.Rule{Kind: cfi.IsRegister, Base: arch.SP, Offset: size}}
	savedFP := cfi.Rule{Kind: cfi.AtCFA, Column: arch.FP}
	switch {
	case arch == flow.X86:
		row.CFA.Offset += wordBytes
		row.Return, savedFP.Offset = cfi.Rule{Kind: cfi.AtCFA, Offset: -wordBytes}, -2*wordBytes
	case size == 0:
		row.Return = cfi.Rule{Kind: cfi.IsRegister, Base: linkRegister}
	default:
		row.Return, savedFP.Offset = cfi.Rule{Kind: cfi.AtCFA, Offset: -size}, -size-wordBytes
	}
	// Go preserves no register but the frame pointer.
	for column := range uint8(cfi.Columns) {
		if column == arch.FP && size > 0 {
			row.Saved = append(row.Saved, savedFP)
		} else if column != arch.FP && column != arch.SP && arch.Preserved>>column&1 != 0 {
			row.Saved = append(row.Saved, cfi.Rule{Kind: cfi.Undefined, Column: column})
		}
	}
	return row
}
