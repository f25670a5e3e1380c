// Package recipe describes what to save of a process's memory at each sample, for a runtime whose
// frames will have changed by the time that the sample is read.
//
// A recipe is a short program for a machine with eight variables, which can only read. BPF, the
// inline hook and Run all follow it, so none of them knows a language. bpf/recipe.h is the same in C.
package recipe

import (
	"encoding/binary"
	"fmt"
	"slices"
)

// The limits of a process's recipes together. A run that reaches one ends, and keeps its output.
const (
	MaxInstructions = 192
	MaxSteps        = 14336
	MaxOutputBytes  = 16 << 10
	// MaxDigestBytes is how much of its range Digest reads.
	MaxDigestBytes = 256
)

// Var is a variable, from 0 to 7. All start as zero.
type Var uint8

const variables = 8

type op uint8

const (
	opEnd op = iota
	opSet
	opThreadPointer
	opStackPointer
	opOffset
	opAdd
	opSubtract
	opAnd
	opShift
	opLoad
	opEmit
	opCopy
	opDigest
	opJump
	opJumpEqual
	opJumpBelow
	opJumpSeen
	opStack
)

// Instruction is one step. The functions of this package make them.
type Instruction struct {
	op      op
	a, b, c Var
	value   uint64
	// label is that of a jump's target or, with opEnd, of this place.
	label string
}

// Recipe is a list of instructions.
type Recipe []Instruction

// Set is v = value.
func Set(v Var, value uint64) Instruction { return Instruction{op: opSet, a: v, value: value} }

// ThreadPointer sets v to the base of fs on x86-64, and to tpidr_el0 on arm64.
func ThreadPointer(v Var) Instruction { return Instruction{op: opThreadPointer, a: v} }

// StackPointer sets v to the start of the sample's copy of the stack.
func StackPointer(v Var) Instruction { return Instruction{op: opStackPointer, a: v} }

// Offset is v = from + offset.
func Offset(v, from Var, offset int64) Instruction {
	return Instruction{op: opOffset, a: v, b: from, value: uint64(offset)}
}

// Add is v += other.
func Add(v, other Var) Instruction { return Instruction{op: opAdd, a: v, b: other} }

// Subtract is v -= other.
func Subtract(v, other Var) Instruction { return Instruction{op: opSubtract, a: v, b: other} }

// And is v = from & mask.
func And(v, from Var, mask uint64) Instruction {
	return Instruction{op: opAnd, a: v, b: from, value: mask}
}

// Shift is v = from << bits, or from >> -bits.
func Shift(v, from Var, bits int) Instruction {
	return Instruction{op: opShift, a: v, b: from, value: uint64(bits)}
}

// Load sets v to the eight bytes at from + offset, or to zero if they cannot be read.
func Load(v, from Var, offset int64) Instruction {
	return Instruction{op: opLoad, a: v, b: from, value: uint64(offset)}
}

// Emit outputs v, for Output.Word.
func Emit(v Var) Instruction { return Instruction{op: opEmit, a: v} }

// Copy outputs length bytes from address, for Output.Bytes: at most limit, and as many as there is
// room for. The copy ends before the first page that cannot be read.
func Copy(address, length Var, limit int) Instruction {
	return Instruction{op: opCopy, b: address, c: length, value: uint64(limit)}
}

// Digest mixes length, and up to MaxDigestBytes of that many bytes from address, into the hash in v.
func Digest(v, address, length Var) Instruction {
	return Instruction{op: opDigest, a: v, b: address, c: length}
}

// Label names a place. A jump to End ends the recipe.
func Label(name string) Instruction { return Instruction{label: name} }

// End is a label that every recipe has.
const End = "end"

// Jump goes on at a label.
func Jump(label string) Instruction { return Instruction{op: opJump, label: label} }

// JumpIfEqual jumps if v == value.
func JumpIfEqual(v Var, value uint64, label string) Instruction {
	return Instruction{op: opJumpEqual, a: v, value: value, label: label}
}

// JumpIfBelow jumps if v < other.
func JumpIfBelow(v, other Var, label string) Instruction {
	return Instruction{op: opJumpBelow, a: v, b: other, label: label}
}

// JumpIfSeen notes the hash in v, and jumps if an earlier run noted it lately, so that what never
// changes is seldom output. That earlier output may have been lost. It also jumps once half the room
// for output is used. It outputs 1 if it jumps, and else 0.
func JumpIfSeen(v Var, label string) Instruction {
	return Instruction{op: opJumpSeen, a: v, label: label}
}

// Stack names a stack, of length bytes from address. If that is the stack pointer, it says where the
// thread's stack ends. Any other becomes the far part of the sample's copy, outside the output.
func Stack(address, length Var) Instruction { return Instruction{op: opStack, a: address, b: length} }

// separator comes before each recipe's output.
const separator = 0x9c3d_41f7_a2e8_5b06

// Assemble returns a process's recipes as one program, in the form of bpf/recipe.h. It is nil if all are.
func Assemble(recipes ...Recipe) ([]byte, error) {
	if !slices.ContainsFunc(recipes, func(r Recipe) bool { return r != nil }) {
		return nil, nil
	}
	var program []byte
	for _, r := range recipes {
		const last = variables - 1
		r = slices.Concat(Recipe{Set(last, separator), Emit(last), Set(last, 0)}, r)
		if len(program) > 0 { // undo what the last recipe has set
			for v := range Var(last) {
				r = slices.Insert(r, 0, Set(v, 0))
			}
		}
		var err error
		if program, err = r.appendTo(program); err != nil {
			return nil, err
		}
	}
	if len(program) > MaxInstructions*instructionBytes {
		return nil, fmt.Errorf("its recipes have %d instructions, and the limit is %d", len(program)/instructionBytes, MaxInstructions)
	}
	return program, nil
}

const instructionBytes = 16

func (r Recipe) appendTo(program []byte) ([]byte, error) {
	places, next := map[string]int{"": 0}, len(program)/instructionBytes
	for _, in := range r {
		if in.op == opEnd {
			places[in.label] = next
		} else {
			next++
		}
	}
	places[End] = next
	for _, in := range r {
		target, known := places[in.label]
		if !known || max(in.a, in.b, in.c) >= variables {
			return nil, fmt.Errorf("bad instruction in a recipe: %+v", in)
		}
		if in.op != opEnd {
			program = append(program, byte(in.op), byte(in.a), byte(in.b), byte(in.c))
			program = binary.LittleEndian.AppendUint32(program, uint32(target))
			program = binary.LittleEndian.AppendUint64(program, in.value)
		}
	}
	return program, nil
}
