package pclntab

import (
	"errors"
	"fmt"
)

// gofuncWords lists the word index of gofunc in runtime.moduledata: from Go 1.27, from Go 1.20 and
// from Go 1.18. The table's magic number does not identify the layout, and a program may lack its
// version string, so each index is validated against the inline trees that gofunc must point to.
var gofuncWords = [...]int{43, 40, 38}

const (
	maxScannedFunctions = 1 << 14
	maxSampleCount      = 32
)

// ErrUnknownLayout means that the inline trees were not found. Function names and frame sizes do not depend on them.
var ErrUnknownLayout = errors.New("runtime.moduledata matches no layout of Go 1.18 to 1.27, so inlined code has no function names or lines: upgrade allocprof")

// LayoutError returns an error that wraps ErrUnknownLayout if no layout fits the file, and otherwise nil.
func (t *Table) LayoutError() error { return t.layoutErr }

// selectLayout sets funcdata from the words of runtime.moduledata, or else layoutErr.
func (t *Table) selectLayout(words []uint64) {
	samples := t.sampleFunctionsWithInlining()
	if len(samples) == 0 {
		return // compiled with -l, so gofunc is not needed
	}
	for _, index := range gofuncWords {
		if index < len(words) && t.isGofunc(words[index], samples) {
			t.funcdata = words[index]
			return
		}
	}
	t.layoutErr = fmt.Errorf("read the Go code of %s: %w", t.file.Path, ErrUnknownLayout)
}

// sampleFunctionsWithInlining returns up to maxSampleCount functions that have an inline tree.
func (t *Table) sampleFunctionsWithInlining() (samples []Func) {
	stride := t.count/maxScannedFunctions + 1
	for index := 0; index < t.count && len(samples) < maxSampleCount; index += stride {
		f, ok := t.function(index)
		if !ok {
			continue
		}
		if indexes, _ := f.inlining(); indexes != 0 {
			samples = append(samples, f)
		}
	}
	return samples
}

// isGofunc reports whether the inline trees of the samples are relative to addr. It tolerates one
// invalid tree in eight, so that a partly corrupt file loses only the corrupt functions.
func (t *Table) isGofunc(addr uint64, samples []Func) bool {
	invalidCount := 0
	for _, f := range samples {
		if !f.hasInlineTree(addr) {
			invalidCount++
		}
	}
	return invalidCount <= len(samples)/8
}

// hasInlineTree validates the first entry of the function's tree. The compiler lists a caller before
// its callees, so that entry is a call from the function's own code.
func (f Func) hasInlineTree(gofunc uint64) bool {
	t := f.table
	indexes, treeOffset := f.inlining()
	name, callOffset, ok := t.readInlinedCall(gofunc, treeOffset, 0)
	// Zeroed memory decodes as a call to the first name in the table.
	if !ok || name == t.string(t.names, 0) {
		return false
	}
	_, inFunction := f.FrameSize(f.Entry + callOffset)
	return inFunction && f.value(indexes, f.Entry+callOffset) < 0
}
