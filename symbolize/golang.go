package symbolize

import (
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/pclntab"
)

func (m *module) adoptGoTable(file *objfile.File) {
	table, err := pclntab.Open(file)
	if table != nil {
		err = table.LayoutError()
	}
	m.goTable = table
	m.report(badGoTable, err)
}

// goLines names Go code from its own table, so that the names are the same with and without DWARF.
func goLines(table *pclntab.Table, addr uint64) (lines []Line) {
	f, ok := table.Find(addr)
	if !ok {
		return nil
	}
	for _, frame := range f.Frames(addr) {
		if frame.Function == "" {
			return nil
		}
		lines = append(lines, Line{Function: bounded(withoutShapes(frame.Function)), SystemName: frame.Function, File: frame.File, Line: frame.Line})
	}
	return lines
}

// withoutShapes names a generic function as Go's tracebacks do.
func withoutShapes(name string) string {
	if first, last := strings.IndexByte(name, '['), strings.LastIndexByte(name, ']'); 0 <= first && first < last {
		return name[:first] + "[...]" + name[last+1:]
	}
	return name
}
