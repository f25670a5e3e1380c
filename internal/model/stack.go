package model

import (
	"fmt"
	"hash/maphash"
	"path"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/symbolize"
)

// Stack is a named call stack.
type Stack struct {
	// ID is the stack_id of the metrics.
	ID uint64
	// Frames are leaf first, with one for each inlined function. Stacks share them.
	Frames []*Frame
}

// Hex is the ID as the metrics give it.
func (s Stack) Hex() string { return (&aggregate.Stack{ID: s.ID}).Label() }

// NameHash is the same for stacks that read the same, as two calls on one line do.
func (s Stack) NameHash() uint64 {
	var hash maphash.Hash
	hash.SetSeed(nameSeed)
	for _, frame := range s.Frames {
		maphash.WriteComparable(&hash, Frame{Function: frame.Function, File: frame.File, Line: frame.Line, Module: frame.Module})
	}
	return hash.Sum64()
}

var nameSeed = maphash.MakeSeed()

// Functions gives the name of each frame.
func (s Stack) Functions() []string {
	names := make([]string, len(s.Frames))
	for i, frame := range s.Frames {
		names[i] = frame.Function
	}
	return names
}

// Frame is a place in a function.
type Frame struct {
	Function string `json:"function"`
	// File and Line are zero without debug information.
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitempty"`
	// Module is the path of the executable or library.
	Module string `json:"module,omitempty"`

	// SystemName is the mangled name.
	SystemName string `json:"-"`

	origin origin
	// managed is set for Python, Java and Go, and startsThread for the start-up code at the root of a stack.
	managed, startsThread bool
}

// NewFrame names a line in a module, and works out whose code it is, for Owner.
func NewFrame(line symbolize.Line, module string) *Frame {
	return newFrame(line, module, moduleOrigin(module))
}

func newFrame(line symbolize.Line, module string, ofModule origin) *Frame {
	f := &Frame{Function: line.Function, File: line.File, Line: line.Line, Module: module, SystemName: line.SystemName}
	f.origin, f.managed = originOf(f, ofModule)
	f.startsThread = f.Function == "_start" || f.Function == "start_thread" || strings.HasPrefix(f.Function, "__libc_start_") ||
		strings.Contains(f.Function, "::__rust_begin_short_backtrace")
	return f
}

// Place says briefly where the frame's code is: "file.c:12", or else the module.
func (f *Frame) Place() string {
	switch {
	case f.File != "" && f.Line > 0:
		return fmt.Sprintf("%s:%d", path.Base(f.File), f.Line)
	case f.File != "":
		return path.Base(f.File)
	case f.Module == "" || f.nameless():
		return ""
	}
	return path.Base(f.Module)
}

// Fit gives the function and its place in at most width columns. The function is cut first.
func (f *Frame) Fit(width int) string {
	place := ansi.Truncate(f.Place(), width/2, "…")
	return strings.TrimSuffix(ansi.Truncate(f.Function, width-ansi.StringWidth(place)-2, "…")+"  "+place, "  ")
}

// nameless is true of a frame that no symbol covers.
func (f *Frame) nameless() bool { return strings.Contains(f.Function, "+0x") }

// isMarker is true of a frame such as [truncated], which is no code.
func (f *Frame) isMarker() bool {
	return strings.HasPrefix(f.Function, "[") && strings.HasSuffix(f.Function, "]")
}
