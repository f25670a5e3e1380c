// Package runtimes is the interface to the languages whose frames a native unwinder cannot see.
// Each has a folder here, and a line in package known. One goroutine makes all calls.
//
// A process's memory is untrusted, and has changed since the sample: bound every walk, check what
// is read, and leave a frame out rather than guess it.
package runtimes

import (
	"io"
	"os"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/symbolize"
)

// Runtime is a language's implementation.
type Runtime struct {
	// Name is a lowercase word. In brackets it is the module of the runtime's frames, and it is part of their stack IDs.
	Name string
	// Inspect is called once for every file that any process maps, so it must be quick to say no,
	// with nil and nil. An error means that the file has the runtime in a form that cannot be read.
	Inspect func(file *objfile.File) (Build, error)
}

// Build is one file that holds a runtime.
type Build interface {
	// Attach is called when a process has mapped the file, and again for each child that it forks.
	// The runtime may not have started yet.
	Attach(process Process) (Reader, error)
}

// Process is what a Reader may use of its process.
type Process struct {
	// Bias turns an address in the runtime's file into one in the process.
	Bias uint64
	// Memory fails once the process has ended.
	Memory io.ReaderAt
	// Files lists the ELF files that are mapped now. They must not be kept.
	Files func() []*objfile.File
	// Open opens a regular file inside the process's root.
	Open func(path string) (*os.File, error)
	// Fail tells the user, once, why the process has no frames of this runtime.
	Fail func(error)
}

// Reader finds one runtime's frames in the samples of one process. It may also be a Capturer, a
// Stepper or a Poller.
type Reader interface {
	// Frames appends to out the frames of walk, leaf first, with the runtime's own put in their
	// place, and less those that are only its machinery.
	Frames(out, walk []Frame, sample *Sample) []Frame
}

// Capturer needs memory as it was at the sample, beyond the thread's stack.
type Capturer interface {
	// Recipe is asked for after Attach, and again whenever the process maps a file. It may be nil.
	Recipe() recipe.Recipe
}

// Stepper takes part in the walk, where the runtime has frames that the unwinder cannot cross.
type Stepper interface {
	// Begin comes before each walk, and Frames after it.
	Begin(sample *Sample)
	unwind.Stepper
}

// Poller is called between samples, ten to fifty times a second, and when the process maps a file.
type Poller interface {
	// Poll is given the time on the clock of Sample.Time.
	Poll(now uint64)
}

// Sample is what was saved when a thread allocated, or touched a page. It is valid for one walk.
type Sample struct {
	// Time is in nanoseconds of CLOCK_MONOTONIC.
	Time uint64
	// Stack is the copy of the thread's stack.
	Stack unwind.Stack
	// Captured is what the Reader's recipe gave. It is empty if that did not run.
	Captured recipe.Output
	// Truncated is for Frames to set, if its result stops short of the thread's first function.
	Truncated bool
}

// Frame is a native frame, or else one that a runtime has named.
type Frame struct {
	// PC is as in unwind.Walk. SP is the least address that the frame may have on its stack.
	PC, SP uint64
	// Index is the one that a Stepper was given with this frame.
	Index int
	// Source is set, and the rest ignored, in a runtime's frame. Its Function must not be empty.
	Source symbolize.Line
	// Runtime is filled in for the Reader.
	Runtime string
}

// IsNative reports whether no runtime has named the frame.
func (f *Frame) IsNative() bool { return f.Source.Function == "" }
