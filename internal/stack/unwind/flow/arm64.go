package flow

import (
	"encoding/binary"

	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
)

const x19, x29, x30, armSP = 19, 29, 30, 31

// ARM64 is AArch64 under its procedure call standard.
var ARM64 = &Arch{
	ABI:       cfi.ABI{SP: armSP, FP: x29, Preserved: 1<<x30 - 1<<x19},
	link:      x30,
	callSizes: []uint64{4},
	step:      4,
	decode:    decodeARM64,
}

// word is an A64 instruction. arm64asm is of no use here: it hides the immediates of its operands,
// and lacks the instructions of pointer authentication.
type word uint32

func (w word) is(mask, pattern word) bool { return w&mask == pattern }

func (w word) bits(low, count int) int32 { return int32(w >> low & (1<<count - 1)) }

func (w word) signed(low, count int) int32 { return int32(w<<(32-low-count)) >> (32 - count) }

// base returns a register field in which 31 is the stack pointer.
func (w word) base(low int) uint8 { return uint8(w.bits(low, 5)) }

// register returns a register field in which 31 is the zero register.
func (w word) register(low int) uint8 {
	if w.base(low) == armSP {
		return none
	}
	return w.base(low)
}

func decodeARM64(code []byte, at uint64) instruction {
	if len(code) < 4 {
		return instruction{}
	}
	w, in := word(binary.LittleEndian.Uint32(code)), instruction{size: 4, control: next}
	var distance int32
	switch {
	case w.is(0xfc000000, 0x14000000): // b
		in.control, distance = jump, w.signed(0, 26)
	case w.is(0xfc000000, 0x94000000): // bl
		in.control, distance = call, w.signed(0, 26)
	case w.is(0xff000000, 0x54000000), w.is(0x7e000000, 0x34000000): // b.cond, cbz, cbnz
		in.control, distance = branch, w.signed(5, 19)
	case w.is(0x7e000000, 0x36000000): // tbz, tbnz
		in.control, distance = branch, w.signed(5, 14)
	case w.is(0xfe9f0000, 0xd61f0000): // br, blr and ret, also with authentication
		in.control = [...]control{indirectJump, indirectCall, ret, trap}[w.bits(21, 2)]
	case w == 0xd503201f: // nop
		in.control = padding
	case w.is(0xffff0000, 0), w.is(0xff80001f, 0xd4000000): // udf, brk, hlt
		in.control = trap
	case w.is(0x0a000000, 0x08000000):
		in.effects = w.memoryEffects()
	default:
		in.effects[0] = w.arithmeticEffect()
	}
	in.target = at + 4*uint64(distance)
	return in
}

func (w word) arithmeticEffect() effect {
	subtracts := w.bits(30, 1) == 1
	switch {
	case w.is(0xbf800000, 0x91000000): // add, sub with an immediate
		amount := w.bits(10, 12) << (12 * w.bits(22, 1))
		if subtracts {
			amount = -amount
		}
		return effect{set, w.base(0), w.base(5), amount}
	case w.is(0xbfe0ffff, 0x8b2063ff): // add, sub sp, sp, register
		if subtracts {
			return effect{subtract, armSP, w.register(16), 0}
		}
		return effect{add, armSP, w.register(16), 0}
	case w.is(0xffe0ffe0, 0xaa0003e0): // mov from a register
		return effect{set, w.register(0), w.register(16), 0}
	case w.is(0x7fe00000, 0x52800000): // mov of a 16-bit constant
		return effect{set, w.register(0), none, w.bits(5, 16)}
	case w.is(0x3fe00000, 0x0b200000), w.is(0x7f800000, 0x12000000), w.is(0xff20f000, 0x04205000):
		// add, sub with an extended register; and with a mask; SVE's addvl: all may write sp.
		return effect{forget, w.base(0), none, 0}
	case w.is(0x1fe00000, 0x1a400000): // ccmp has no destination
	case w.is(0x1c000000, 0x10000000), w.is(0x0e000000, 0x0a000000), w.is(0xfff00000, 0xd5300000):
		// The rest of integer arithmetic, and mrs.
		return effect{forget, w.register(0), none, 0}
	}
	return effect{}
}

func (w word) memoryEffects() (effects [3]effect) {
	var (
		base, integer = w.base(5), w.bits(26, 1) == 0
		loads, whole  bool
		offset, mode  int32
		count         = 1
	)
	const postIndex, preIndex = 1, 3
	switch {
	case w.is(0x3a000000, 0x28000000): // ldp, stp
		scale := 2 + w.bits(30, 2)
		if integer {
			scale = 2 + w.bits(31, 1)
		}
		loads, whole, count = w.bits(22, 1) == 1, scale == 3, 2
		offset, mode = w.signed(15, 7)<<scale, w.bits(23, 2)
	case w.is(0x3b000000, 0x39000000): // ldr, str with a scaled offset
		loads, whole, offset = w.bits(22, 2) != 0, w.bits(30, 2) == 3, w.bits(10, 12)*wordBytes
	case w.is(0x3b200000, 0x38000000): // ldur, stur, and ldr, str that move their base
		loads, whole = w.bits(22, 2) != 0, w.bits(30, 2) == 3
		offset, mode = w.signed(12, 9), w.bits(10, 2)
	default:
		loads = w.bits(22, 1) == 1
	}
	at := offset
	if mode == postIndex {
		at = 0
	}
	for i := 0; integer && i < count; i++ {
		register := w.register(10 * i)
		switch {
		case whole && loads:
			effects[i] = effect{load, register, base, at + int32(i)*wordBytes}
		case whole:
			effects[i] = effect{store, register, base, at + int32(i)*wordBytes}
		case loads:
			effects[i] = effect{forget, register, none, 0}
		}
	}
	if mode == postIndex || mode == preIndex {
		effects[2] = effect{set, base, base, offset}
	}
	return effects
}
