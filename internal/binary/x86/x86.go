// Package x86 decodes x86-64 instructions, for every package that reads or moves machine code.
//
// An instruction's length, control flow and relative address come from its encoding alone, so they
// are right for extensions that nobody has named here. Its name and operands come from x86asm, but
// only where that can be trusted: it lacks many instructions, and gives some a wrong length.
package x86

import (
	"bytes"
	"errors"

	"golang.org/x/arch/x86/x86asm"
)

// maxLen is the length of the longest instruction that a processor accepts.
const maxLen = 15

// The errors of Decode.
var (
	ErrTruncated = errors.New("the code ends inside an instruction")
	ErrUnknown   = errors.New("unknown instruction")
)

// Encoding is the family of an instruction's encoding.
type Encoding uint8

// The encodings. APX's are not understood.
const (
	Legacy Encoding = iota
	VEX
	EVEX
	XOP
)

// Flow says where control goes after an instruction.
type Flow uint8

// The kinds of control flow.
const (
	Next   Flow = iota
	Branch      // to its target, or on
	Jump
	Call
	IndirectJump
	IndirectCall
	Return
	Syscall // into the kernel, which sees its address, and then on
	Trap    // raises a signal
	Far     // a far call, jump or return: to an unknown place
)

// Inst is a decoded instruction.
type Inst struct {
	Len      int
	Flow     Flow
	Encoding Encoding
	// Prefixes holds the legacy prefixes, as a part of the code that was decoded.
	Prefixes []byte
	// REX is the REX prefix, or 0.
	REX byte
	// Map is the opcode map: 0 for one-byte opcodes, and 1, 2 and 3 for those after 0f, 0f38 and 0f3a.
	Map, Opcode byte
	// RIPOffset is where the 4-byte displacement of a RIP-relative operand starts, or 0 if there is none.
	RIPOffset int
	// LandingPad is true of endbr64, whose Op is NOP.
	LandingPad bool
	// VectorWrites holds the general registers that a VEX, EVEX or XOP instruction may write, or zeros.
	VectorWrites [2]x86asm.Reg

	// Op is 0, and there are no Args, for every VEX, EVEX and XOP instruction and a few others.
	Op       x86asm.Op
	Args     x86asm.Args
	DataSize int

	distance int32
}

// IsDirect reports whether the instruction is a branch, jump or call that holds its own target.
func (in *Inst) IsDirect() bool { return in.Flow == Branch || in.Flow == Jump || in.Flow == Call }

// IsJcc reports whether it is a branch on the flags, whose condition is the low half of Opcode.
func (in *Inst) IsJcc() bool { return in.Flow == Branch && in.Opcode < 0x90 }

// Target returns the address that a direct branch or a RIP-relative operand refers to, given the
// instruction's own.
func (in *Inst) Target(addr uint64) uint64 { return addr + uint64(in.Len) + uint64(in.distance) }

var endbr64 = []byte{0xf3, 0x0f, 0x1e, 0xfa}

// Decode decodes the instruction that code starts with. After an error nothing is known, not even
// where the next instruction starts.
func Decode(code []byte) (Inst, error) {
	var d decoder
	copy(d.code[:maxLen], code)
	known := d.decode()
	switch {
	case d.at > len(code) && len(code) < maxLen:
		return Inst{}, ErrTruncated
	case !known || d.at > maxLen:
		return Inst{}, ErrUnknown
	}
	in := d.Inst
	in.Len, in.Prefixes = d.at, code[:d.prefixes]
	if in.Encoding == Legacy {
		in.describe(code[:in.Len])
	}
	return in, nil
}

func (in *Inst) describe(code []byte) {
	if bytes.Equal(code, endbr64) {
		in.Op, in.LandingPad = x86asm.NOP, true
		return
	}
	if named, err := x86asm.Decode(code, 64); err == nil && named.Op != 0 && named.Len == in.Len {
		in.Op, in.Args, in.DataSize = named.Op, named.Args, named.DataSize
	}
}
