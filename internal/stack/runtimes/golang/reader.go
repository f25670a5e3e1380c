package golang

import (
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/internal/stack/unwind/flow"
)

// Offsets in runtime.g, which have not changed since Go 1.18.
const gStackStart, gStackEnd, gM, gSavedSP, gSavedPC = 0, 8, 48, 56, 64

// curgOffsets are those that runtime.m.curg has had: before Go 1.25, and since.
var curgOffsets = []int64{192, 184}

type reader struct {
	*build
	bias uint64

	// The goroutine that the sampled thread had left; all zero if there was none.
	g, savedSP, savedPC, stackEnd uint64
	// callbackSP is where the innermost callback that has not been crossed left the thread's stack.
	callbackSP uint64
}

// Recipe names the stack of the thread's goroutine, whether the thread is on it or has left it.
func (r *reader) Recipe() recipe.Recipe {
	const current, m, user, sp, end, word recipe.Var = 0, 1, 2, 3, 4, 5
	steps := recipe.Recipe{recipe.ThreadPointer(current), recipe.JumpIfEqual(current, 0, recipe.End)}
	if r.slot.inGOT != 0 {
		steps = append(steps, recipe.Set(word, r.bias+r.slot.inGOT), recipe.Load(word, word, 0), recipe.Add(current, word))
	}
	steps = append(steps,
		recipe.Load(current, current, r.slot.offset), recipe.JumpIfEqual(current, 0, recipe.End),
		recipe.Load(m, current, gM), recipe.JumpIfEqual(m, 0, recipe.End))
	for _, offset := range curgOffsets { // the right one leads back to m
		steps = append(steps, recipe.Load(user, m, offset), recipe.Load(word, user, gM), recipe.Subtract(word, m), recipe.JumpIfEqual(word, 0, "found"))
	}
	return append(steps,
		recipe.Jump(recipe.End),
		recipe.Label("found"),
		recipe.Load(end, user, gStackEnd),
		recipe.Offset(word, user, 0), recipe.Subtract(word, current), recipe.JumpIfEqual(word, 0, "on it"),
		recipe.Emit(user), recipe.Emit(end),
		recipe.Load(word, current, gSavedSP), recipe.Emit(word),
		recipe.Load(word, user, gSavedPC), recipe.Emit(word),
		recipe.Load(sp, user, gSavedSP), recipe.Emit(sp),
		recipe.Jump("name"),
		recipe.Label("on it"),
		recipe.StackPointer(sp),
		recipe.Label("name"),
		recipe.Load(word, user, gStackStart), recipe.JumpIfBelow(sp, word, recipe.End), recipe.JumpIfBelow(end, sp, recipe.End),
		recipe.Subtract(end, sp), recipe.Stack(sp, end))
}

func (r *reader) Begin(sample *runtimes.Sample) {
	captured := sample.Captured
	for _, word := range [...]*uint64{&r.g, &r.stackEnd, &r.callbackSP, &r.savedPC, &r.savedSP} {
		*word, _ = captured.Word()
	}
}

func (r *reader) Frames(out, walk []runtimes.Frame, _ *runtimes.Sample) []runtimes.Frame {
	return append(out, walk...)
}

func (r *reader) Step(_ int, frame *cfi.Frame, atReturn bool, stack *unwind.Stack, caller *cfi.Frame) unwind.Step {
	for _, s := range r.switchers {
		if addr := frame.PC - r.bias; s.start < addr && addr <= s.end && atReturn {
			if s.role == schedules {
				return unwind.Outermost
			}
			if !r.cross(s, frame, stack, caller) {
				return unwind.Stuck
			}
			return unwind.Stepped
		}
	}
	return unwind.NotMine
}

func (r *reader) cross(s switcher, frame *cfi.Frame, stack *unwind.Stack, caller *cfi.Frame) bool {
	// leave unwinds the function from the stack pointer that it had before it switched.
	leave := func(sp uint64) bool {
		before, row := cfi.Frame{}, unwind.GoRow(r.arch, s.frameSize)
		before.Set(r.arch.SP, sp, true)
		return row.Apply(&r.arch.ABI, &before, caller, stack)
	}
	switch s.role {
	case callsC:
		sp, known := frame.Get(r.arch.SP)
		depth, _ := stack.Word(sp + r.depthAt)
		g, read := stack.Word(sp + r.gAt)
		if known && read && g == 0 { // it was on the thread's stack already, and noted its stack pointer
			return depth > sp && leave(depth)
		}
		return known && read && g == r.g && leave(r.stackEnd-depth)
	case callsSystem:
		return r.g != 0 && leave(r.savedSP)
	case growsStack:
		// On arm64 the return address of that function is not on the stack yet, so the walk ends there.
		caller.PC = r.savedPC
		caller.Set(r.arch.SP, r.savedSP, true)
		return r.g != 0
	default:
		if r.g == 0 || r.arch != flow.X86 {
			return false
		}
		sp := r.callbackSP
		r.callbackSP, _ = stack.Word(sp)
		return leave(sp)
	}
}
