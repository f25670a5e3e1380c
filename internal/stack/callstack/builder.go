// Package callstack turns what a sample saved of a thread into frames: it unwinds the native stack,
// and has the process's runtimes add theirs. All of it belongs to one goroutine.
package callstack

import (
	"debug/elf"
	"runtime"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/stack/unwind"
)

// Thread is what a sample saved. The fields are as in loader.Sample.
type Thread struct {
	Time             uint64
	Registers        unwind.Registers
	Stack, Captured  []byte
	Far              unwind.Far
	AtReturn, AtExit bool
	// AtFault says that the thread may have been anywhere, deep inside the allocator too.
	AtFault bool
	// InPool says that a pool's function made the call. Its frames are the allocator's too.
	InPool bool
}

// Builder makes the stacks of any number of processes.
type Builder struct {
	files    *codemap.Files
	runtimes []runtimes.Runtime
	unwinder *unwind.Unwinder

	pcs        []uint64
	complete   bool
	walk, next []runtimes.Frame
	frames     []aggregate.Frame
}

// NewBuilder returns a Builder for processes whose spaces come from files.
func NewBuilder(files *codemap.Files, known []runtimes.Runtime) (*Builder, error) {
	unwinder, err := unwind.New(map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH])
	return &Builder{files: files, runtimes: known, unwinder: unwinder}, err
}

// Frames returns a thread's stack, leaf first, less the allocator's own frames. It is valid until the next call.
// inAllocator is set if a fault came inside the allocator.
func (b *Builder) Frames(thread *Thread, space *codemap.Space, found *Runtimes) (_ []aggregate.Frame, inAllocator bool) {
	if thread.Stack == nil {
		return append(b.frames[:0], aggregate.Lost), false
	}
	b.begin(thread, found)
	b.pcs, b.complete = b.unwinder.Walk(&thread.Registers, thread.AtReturn, thread.Stack, space, b.pcs)
	callers := b.pcs
	if thread.AtFault || thread.InPool {
		callers, inAllocator = space.AboveAllocator(callers)
	} else if thread.AtExit && len(callers) > 1 {
		callers = callers[1:]
	}
	if len(found.readers) == 0 {
		b.frames = space.Frames(b.frames[:0], callers, b.complete)
	} else {
		truncated := b.addRuntimes(found, len(b.pcs)-len(callers))
		b.name(space, b.complete && !truncated)
	}
	return b.frames, inAllocator
}

// Reached returns the stack pointer of the outermost frame of the last walk, and whether that frame was the thread's first.
func (b *Builder) Reached() (sp uint64, complete bool) {
	if pointers := b.unwinder.StackPointers(); len(pointers) > 0 {
		sp = pointers[len(pointers)-1]
	}
	return sp, b.complete
}

func (b *Builder) begin(thread *Thread, found *Runtimes) {
	b.unwinder.Steppers, b.unwinder.Far = b.unwinder.Steppers[:0], thread.Far
	captured := recipe.Output(thread.Captured)
	for _, r := range found.readers {
		r.sample = runtimes.Sample{Time: thread.Time, Stack: unwind.Stack{Base: b.unwinder.StackPointer(&thread.Registers), Data: thread.Stack, Far: thread.Far}}
		if r.recipe != nil {
			r.sample.Captured = captured.Next()
		}
		if stepper, ok := r.Reader.(runtimes.Stepper); ok {
			stepper.Begin(&r.sample)
			b.unwinder.Steppers = append(b.unwinder.Steppers, stepper)
		}
	}
}

// addRuntimes leaves out the walk's first skipped frames.
func (b *Builder) addRuntimes(found *Runtimes, skipped int) (truncated bool) {
	b.walk = b.walk[:0]
	for i, sp := range b.unwinder.StackPointers()[skipped:] {
		b.walk = append(b.walk, runtimes.Frame{PC: b.pcs[skipped+i], SP: sp, Index: skipped + i})
	}
	for _, r := range found.readers {
		b.walk, b.next = r.Frames(b.next[:0], b.walk, &r.sample), b.walk
		truncated = truncated || r.sample.Truncated
		r.sample = runtimes.Sample{}
		for i := range b.walk {
			if f := &b.walk[i]; !f.IsNative() && f.Runtime == "" {
				f.Runtime = r.name
			}
		}
	}
	return truncated
}

func (b *Builder) name(space *codemap.Space, complete bool) {
	b.frames = b.frames[:0]
	for i := range b.walk {
		f, ok := &b.walk[i], len(b.frames) < unwind.MaxFrames
		if ok && f.IsNative() {
			b.frames, ok = space.AppendFrame(b.frames, f.PC)
		} else if ok {
			b.frames = append(b.frames, b.files.SourceFrame(f.Runtime, f.Source))
		}
		if !ok {
			complete = false
			break
		}
	}
	if !complete || len(b.frames) == 0 {
		b.frames = append(b.frames, aggregate.Truncated)
	}
}
