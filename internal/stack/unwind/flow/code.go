// Package flow works out unwinding rules for code that has no tables, by following its instructions
// while it keeps track of the stack pointer and the saved registers. What it finds is a guess, to
// be checked against the stack.
package flow

import (
	"io"

	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
)

const (
	chunkBytes          = 1024
	maxInstructionBytes = 16
)

// Arch is an instruction set and its calling convention.
type Arch struct {
	cfi.ABI
	// link is the register in which a call leaves the return address; none if it is pushed.
	link uint8
	// callSizes are the lengths that a call instruction can have.
	callSizes []uint64
	// step is the alignment of instructions.
	step   uint64
	decode func(code []byte, at uint64) instruction
}

func (a *Arch) pushesReturn() bool { return a.link == none }

// control is where an instruction goes next.
type control uint8

const (
	trap control = iota // also whatever could not be decoded
	next
	padding
	call
	indirectCall
	branch
	jump
	indirectJump
	ret
)

func (c control) isCall() bool { return c == call || c == indirectCall }

// instruction is as much of a machine instruction as bears on the stack.
type instruction struct {
	size    uint64
	control control
	target  uint64 // of a call, branch or jump
	effects [3]effect
}

// Code is the executable segment of a file from offset Start up to End. All its positions are file
// offsets. It keeps what it reads, so it is made for one question or a few, and then dropped.
type Code struct {
	Arch       *Arch
	File       io.ReaderAt
	Start, End uint64

	chunks  map[uint64][]byte
	returns map[uint64]bool
	// The instructions that may still be followed: in the function in question, and in its callees.
	budget, calleeBudget int
}

// Bytes returns the code at a position: at least 16 bytes, unless the segment ends sooner.
func (c *Code) Bytes(at uint64) []byte {
	if at < c.Start || at >= c.End {
		return nil
	}
	start := at - at%chunkBytes
	chunk, ok := c.chunks[start]
	if !ok {
		chunk = make([]byte, min(chunkBytes+maxInstructionBytes, c.End-start))
		n, _ := c.File.ReadAt(chunk, int64(start)) // what cannot be read decodes as nothing, and gives no guess
		chunk = chunk[:n]
		if c.chunks == nil {
			c.chunks = map[uint64][]byte{}
		}
		c.chunks[start] = chunk
	}
	return chunk[min(int(at-start), len(chunk)):]
}

func (c *Code) instruction(at uint64) instruction { return c.Arch.decode(c.Bytes(at), at) }

// callBefore returns the call instruction that returns to at.
func (c *Code) callBefore(at uint64) (instruction, bool) {
	for _, size := range c.Arch.callSizes {
		if in := c.instruction(at - size); in.size == size && in.control.isCall() {
			return in, true
		}
	}
	return instruction{}, false
}

// FollowsCall reports whether at can be a return address.
func (c *Code) FollowsCall(at uint64) bool {
	_, ok := c.callBefore(at)
	return ok
}

// Guess returns the rules at a position. atReturn says that it is a return address, and not an
// interrupted instruction.
func (c *Code) Guess(at uint64, atReturn bool) (row cfi.Row, ok bool) {
	if atReturn && !c.FollowsCall(at) {
		return row, false
	}
	row, ok = c.epilogue(at, atReturn)
	// On arm64 an epilogue counts from the stack pointer, which is lost in JIT frames.
	if atReturn && (!ok || !c.Arch.pushesReturn() && row.CFA.Base == c.Arch.SP) {
		if entered, found := c.prologue(at); found && (!ok || entered.CFA.Base == c.Arch.FP) {
			return entered, true
		}
	}
	return row, ok
}
