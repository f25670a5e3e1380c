package unwind

import "github.com/allocprof/allocprof/internal/stack/unwind/cfi"

// Stack is a copy of a stack.
type Stack = cfi.Stack

// Far is the second part of a copy.
type Far = cfi.Far

// Step is a Stepper's answer.
type Step uint8

const (
	NotMine   Step = iota // the unwinder goes on in its own way
	Stepped               // caller is set, and its PC is a return address
	Outermost             // there is no caller
	Stuck                 // the stack ends here as incomplete
)

// Stepper crosses frames that only a language's runtime understands.
type Stepper interface {
	// Step is offered every frame, before the unwinder tries it. index is the frame's place in the
	// walk. It may cross many frames at once, and may replace *stack to go on in another stack.
	// caller must get its PC, and its stack pointer among its Known registers.
	Step(index int, frame *cfi.Frame, atReturn bool, stack *Stack, caller *cfi.Frame) Step
}

// StackPointer returns the stack pointer among regs.
func (u *Unwinder) StackPointer(regs *Registers) uint64 { return regs.R[u.machine.SP] }

// StackPointers returns, for each frame of the last walk, the least address that it may have on its stack.
func (u *Unwinder) StackPointers() []uint64 { return u.floors }

// stepByRuntime offers f to the Steppers.
func (u *Unwinder) stepByRuntime(index int, f, caller *frame) Step {
	for _, stepper := range u.Steppers {
		caller.Known = 0
		step := stepper.Step(index, &f.Frame, f.atReturn, &u.stack, &caller.Frame)
		if step == Stepped {
			caller.atReturn, caller.floor = true, caller.R[u.machine.SP]
			if !u.locate(caller) {
				return Stuck
			}
		}
		if step != NotMine {
			return step
		}
	}
	return NotMine
}
