package probesite

import (
	"debug/elf"
	"encoding/binary"
)

const (
	framePointer registers = 1 << 29
	linkRegister registers = 1 << 30
	stackPointer registers = 1 << 31
	x19ToX29     registers = 1<<30 - 1<<19
	wordBytes              = 4
)

var machineARM64 = machine{
	decode:   decodeARM64,
	cases:    casesARM64,
	branches: branchesARM64,
	args:     []registers{1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 4, 1 << 5},
	frame:    stackPointer | linkRegister | x19ToX29,

	jumpSlot: uint32(elf.R_AARCH64_JUMP_SLOT), globalData: uint32(elf.R_AARCH64_GLOB_DAT), ifunc: uint32(elf.R_AARCH64_IRELATIVE),
}

// word is one instruction. It is read by class of encoding, which unlike arm64asm also places
// the instructions of later extensions, such as pointer signing and atomics.
type word uint32

func (w word) is(mask, value word) bool    { return w&mask == value }
func (w word) bits(low, count uint) uint64 { return uint64(w) >> low & (1<<count - 1) }
func (w word) signed(low, count uint) uint64 {
	return uint64(int64(w.bits(low, count)<<(64-count)) >> (64 - count))
}

// register reads a field in which 31 is the stack pointer; registerOrZero, one in which it is xzr.
func (w word) register(low uint) registers       { return 1 << w.bits(low, 5) }
func (w word) registerOrZero(low uint) registers { return w.register(low) &^ stackPointer }

func decodeARM64(code []byte, addr uint64) inst {
	if len(code) < wordBytes || addr%wordBytes != 0 {
		return inst{addr: addr, end: addr, writes: allRegisters, probing: refused}
	}
	w := word(binary.LittleEndian.Uint32(code))
	in := inst{addr: addr, end: addr + wordBytes, flow: flowNext, writes: allRegisters}
	switch {
	case w.is(0xffff0000, 0): // udf, and padding
		in.flow, in.probing = flowTrap, refused
	case w.is(0x1c000000, 0x14000000):
		describeControl(&in, w)
	case w.is(0x1c000000, 0x10000000):
		describeImmediate(&in, w)
	case w.is(0x0e000000, 0x0a000000):
		describeArithmetic(&in, w)
	case w.is(0x0a000000, 0x08000000):
		describeAccess(&in, w)
	}
	return in
}

// describeControl covers branches and system instructions. What is emulated and refused follows
// arch/arm64/kernel/probes/decode-insn.c; nop counts as stepped, as it is on most kernels.
func describeControl(in *inst, w word) {
	relative := func(kind flow, low, count uint) {
		in.flow, in.probing = kind, emulated
		in.operand = operand{known: true, offset: in.addr + w.signed(low, count)*wordBytes}
		if kind != flowCall {
			in.writes = 0
		}
	}
	switch {
	case w.is(0xfc000000, 0x14000000): // b
		relative(flowJump, 0, 26)
	case w.is(0xfc000000, 0x94000000): // bl
		relative(flowCall, 0, 26)
	case w.is(0xff000010, 0x54000000), w.is(0x7e000000, 0x34000000): // b.cond, cbz, cbnz
		relative(flowBranch, 5, 19)
	case w.is(0x7e000000, 0x36000000): // tbz, tbnz
		relative(flowBranch, 5, 14)
	case w.is(0xff9f0000, 0xd61f0000), w.is(0xff9f0000, 0xd71f0000): // br, blr, ret, and those that authenticate
		in.flow = [...]flow{flowJump, flowCall, flowReturn, flowUnknown}[w.bits(21, 2)]
		in.operand, in.probing = operand{known: true, base: w.register(5)}, emulated
		if w.bits(10, 6) != 0 {
			in.probing = refused
		}
	case w.is(0xffffff3f, 0xd503241f), w == 0xd503201f: // bti, nop
		in.writes, in.isCopy = 0, true
	case w.is(0xffffff1f, 0xd503231f), w == 0xd50320ff: // paciasp, autiasp and kin; xpaclri
		in.writes = linkRegister
	case w.is(0xffffffe0, 0xd53bd040): // mrs from the thread pointer
		in.writes, in.isCopy = w.registerOrZero(0), true
	case w.is(0xffe0001f, 0xd4200000): // brk
		in.flow, in.probing = flowTrap, refused
	case w.is(0xfe000000, 0xd4000000): // svc, barriers, other hints and system registers
		in.probing = refused
	default:
		in.flow, in.probing = flowUnknown, refused
	}
}

// A copy of x30 counts as a write: a return through it would pass a return probe by.
func readsLink(sources registers) registers { return sources & linkRegister }

func describeImmediate(in *inst, w word) {
	in.writes = w.registerOrZero(0) | readsLink(w.register(5))
	switch {
	case w.is(0x1f000000, 0x10000000): // adr, adrp
		distance := w.signed(5, 19)<<2 | w.bits(29, 2)
		in.operand = operand{known: true, offset: in.addr + distance}
		if w.bits(31, 1) == 1 {
			in.operand.offset = in.addr&^0xfff + distance<<12
		}
		in.writes, in.probing, in.isCopy = w.registerOrZero(0), emulated, true
	case w.is(0x1f800000, 0x12800000): // movz, movn, movk
		in.writes, in.isCopy = w.registerOrZero(0), true
	case w.is(0x3f000000, 0x11000000), w.is(0x1f800000, 0x12000000) && w.bits(29, 2) != 3: // these can write sp
		in.writes |= w.register(0)
		in.switchesStack = w.bits(29, 1) == 0 && w.register(0) == stackPointer && w.register(5)&(stackPointer|framePointer) == 0 ||
			w.is(0x1f800000, 0x12000000) && w.register(0) == stackPointer
		if w.is(0xffc00000, 0x91000000) { // add
			in.operand = operand{known: true, base: w.register(5), offset: w.bits(10, 12)}
			in.setsFramePointer = w.register(0) == framePointer && w.register(5) == stackPointer
		}
	}
}

func describeArithmetic(in *inst, w word) {
	in.writes = w.registerOrZero(0) | readsLink(w.register(5)|w.register(16))
	if w.is(0x3f200000, 0x0b200000) { // add and sub of an extended register can write sp
		in.writes |= w.register(0)
		in.switchesStack = w.bits(29, 1) == 0 && w.register(0) == stackPointer
	}
	in.isCopy = w.is(0x7fe0ffe0, 0x2a0003e0)
	if in.isCopy && w.bits(31, 1) == 1 && in.writes == w.register(0) {
		in.source = w.registerOrZero(16)
	}
	in.isSum = w.is(0xff000000, 0x8b000000)
}

func describeAccess(in *inst, w word) {
	var data registers
	var loads, updatesBase bool
	switch {
	case w.is(0x3b000000, 0x18000000), w.is(0x3f000000, 0x08000000): // of a literal; exclusive or ordered
		in.probing = refused
		return
	case w.is(0x3a000000, 0x28000000): // a pair
		data, loads, updatesBase = w.registerOrZero(0)|w.registerOrZero(10), w.bits(22, 1) == 1, w.bits(23, 1) == 1
	case w.is(0x3b000000, 0x39000000), w.is(0x3b200c00, 0x38200800): // at an unsigned offset, or a register's
		data, loads = w.registerOrZero(0), w.bits(22, 2) != 0
	case w.is(0x3b200000, 0x38000000): // at a signed offset
		data, loads, updatesBase = w.registerOrZero(0), w.bits(22, 2) != 0, w.bits(10, 1) == 1
	default:
		return
	}
	if !loads && w.register(5) != stackPointer {
		return
	}
	in.writes = readsLink(data)
	if loads {
		in.writes |= data
	}
	if updatesBase {
		in.writes |= w.register(5)
	}
	in.isCopy = loads && !updatesBase
	if w.is(0xffc00000, 0xf9400000) { // ldr of 8 bytes
		in.operand = operand{known: true, base: w.register(5), offset: w.bits(10, 12) * 8, loaded: true}
	}
}

// casesARM64 need not read a switch's table, since every word of the function is an instruction.
func casesARM64(_ *image, fn *function, run []inst) (targets []uint64, isSwitch bool) {
	last := len(run) - 1
	if at := writer(run[:last], run[last].operand.base); at < 0 || !run[at].isSum {
		return nil, false
	}
	for addr := fn.Start + wordBytes; addr < fn.End; addr += wordBytes {
		targets = append(targets, addr)
	}
	return targets, true
}

func branchesARM64(code []byte, addr uint64, visit func(from, to uint64)) {
	for ; len(code) >= wordBytes; code, addr = code[wordBytes:], addr+wordBytes {
		if w := word(binary.LittleEndian.Uint32(code)); w.is(0x7c000000, 0x14000000) {
			visit(addr, addr+w.signed(0, 26)*wordBytes)
		}
	}
}
