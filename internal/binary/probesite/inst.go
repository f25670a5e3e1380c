package probesite

import (
	"debug/elf"
	"slices"
)

// flow says where control goes after an instruction.
type flow uint8

const (
	flowUnknown flow = iota // it could not be decoded
	flowNext
	flowBranch // to its destination, or on
	flowJump
	flowCall
	flowReturn
	flowTrap
)

// probing is what the kernel does with a uprobe on an instruction.
type probing uint8

const (
	stepped  probing = iota // runs a copy, which takes a second trap
	emulated                // does its work in the first trap
	refused
)

// registers is a set, by the numbers of the machine's encoding.
type registers uint64

const allRegisters = ^registers(0)

// operand is a value that an instruction forms, or goes to: base + offset, or the word stored there.
type operand struct {
	known  bool
	base   registers // one register, or none
	offset uint64
	loaded bool
}

// inst is what the analysis needs to know of an instruction of either machine.
type inst struct {
	addr, end uint64
	flow      flow
	probing   probing
	// writes may hold more registers than are written, never fewer. A store outside the stack
	// counts as writing all: it might hand a block to another thread before a probe has seen its free.
	writes registers
	// source is the register that it copies whole to the one it writes, if it does just that.
	source  registers
	operand operand
	// isCopy is true if it only moves a value or does nothing.
	isCopy bool
	// isSum is true if it adds two registers, as the last step before a switch's jump does.
	isSum bool
	// switchesStack is true if it may give the stack pointer a value from outside the frame.
	switchesStack bool
	// setsFramePointer is true if it derives the frame pointer from the stack pointer.
	setsFramePointer bool
}

// machine is what differs between architectures.
type machine struct {
	decode func(code []byte, addr uint64) inst
	// cases returns where a switch that ends run may go, and whether that jump is a switch at all.
	cases func(img *image, fn *function, run []inst) (targets []uint64, isSwitch bool)
	// branches visits all that looks like a direct call or jump in code, without decoding it.
	branches func(code []byte, addr uint64, visit func(from, to uint64))
	args     []registers
	// frame is what must be as the caller left it, for BPF to match an entry with its result.
	frame registers
	// The relocation types that fill a slot of the GOT.
	jumpSlot, globalData, ifunc uint32
}

var architectures = map[elf.Machine]*machine{elf.EM_X86_64: &machineX86, elf.EM_AARCH64: &machineARM64}

// maxLookBack bounds the search for the instruction that set a register.
const maxLookBack = 16

// writer returns the index in run of the last instruction that may write reg, or -1.
func writer(run []inst, reg registers) int {
	for i, in := range slices.Backward(run) {
		if len(run)-i > maxLookBack {
			break
		}
		if in.writes&reg != 0 {
			return i
		}
	}
	return -1
}

// evaluate gives the operand of the last instruction of a straight run, free of registers.
func evaluate(run []inst) operand {
	last := run[len(run)-1].operand
	if !last.known || last.base == 0 {
		return last
	}
	at := writer(run[:len(run)-1], last.base)
	if at < 0 || run[at].flow != flowNext || run[at].writes != last.base {
		return operand{}
	}
	base := evaluate(run[max(0, len(run)-maxLookBack-1) : at+1])
	if !base.known || base.loaded && (last.loaded || last.offset != 0) {
		return operand{}
	}
	return operand{known: true, offset: base.offset + last.offset, loaded: base.loaded || last.loaded}
}
