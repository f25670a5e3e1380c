package probesite

import (
	"bytes"
	"debug/elf"
	"encoding/binary"

	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/binary/x86"
)

const (
	rax registers = 1 << iota
	rcx
	rdx
	rbx
	rsp
	rbp
	rsi
	rdi
	r8
	r9
	r10
	r11
	r12
	r13
	r14
	r15
)

var machineX86 = machine{
	decode:   decodeX86,
	cases:    casesX86,
	branches: branchesX86,
	args:     []registers{rdi, rsi, rdx, rcx, r8, r9},
	frame:    rsp | rbx | rbp | r12 | r13 | r14 | r15,

	jumpSlot: uint32(elf.R_X86_64_JMP_SLOT), globalData: uint32(elf.R_X86_64_GLOB_DAT), ifunc: uint32(elf.R_X86_64_IRELATIVE),
}

var flowsX86 = [...]flow{
	x86.Next: flowNext, x86.Syscall: flowNext, x86.Branch: flowBranch, x86.Jump: flowJump, x86.IndirectJump: flowJump,
	x86.Call: flowCall, x86.IndirectCall: flowCall, x86.Return: flowReturn, x86.Trap: flowTrap, x86.Far: flowUnknown,
}

func decodeX86(code []byte, addr uint64) inst {
	in := inst{addr: addr, end: addr, writes: allRegisters, probing: refused}
	decoded, err := x86.Decode(code)
	if err != nil {
		return in
	}
	in.flow, in.end = flowsX86[decoded.Flow], addr+uint64(decoded.Len)
	if bytes.HasPrefix(code, []byte{0, 0}) {
		// An add in form, but only ever padding, whose length may be odd.
		in.flow = flowTrap
		return in
	}
	in.probing = probingX86(&decoded)
	in.switchesStack = switchesStackX86(&decoded)
	in.setsFramePointer = decoded.Op == x86asm.MOV && decoded.Args[0] == x86asm.RBP && decoded.Args[1] == x86asm.RSP
	describeX86(&in, &decoded)
	return in
}

func switchesStackX86(decoded *x86.Inst) bool {
	first, second := decoded.Args[0], decoded.Args[1]
	switch decoded.Op {
	case x86asm.ADD, x86asm.SUB, x86asm.AND:
		if _, byConstant := second.(x86asm.Imm); byConstant {
			return false
		}
	case x86asm.LEA:
		if mem, ok := second.(x86asm.Mem); ok && mem.Index == 0 && (mem.Base == x86asm.RSP || mem.Base == x86asm.RBP) {
			return false
		}
	case x86asm.XCHG:
		return (registerX86(first)|registerX86(second))&rsp != 0
	}
	return registerX86(first) == rsp
}

// probingX86 follows arch/x86/kernel/uprobes.c. Longer nops count as stepped, as they are on most
// kernels. VEX is never probed: kernels refuse it, or take its opcode for that of a branch.
// Nor is any other instruction that is known only by its length.
func probingX86(decoded *x86.Inst) probing {
	if decoded.Op == 0 {
		return refused
	}
	prefixes, rex := decoded.Prefixes, decoded.REX
	for _, prefix := range prefixes {
		if prefix == 0xf0 || prefix&0xe7 == 0x26 { // lock, or one of es, cs, ss and ds
			return refused
		}
	}
	op := decoded.Opcode
	if decoded.Map != 0 {
		op = 0x0f
	}
	switch {
	case decoded.Flow == x86.Call, decoded.Flow == x86.Jump, decoded.IsJcc(), op == 0x90:
		// With REX.B, 0x90 is an exchange that the kernel would skip.
		if bytes.IndexByte(prefixes, 0x66) >= 0 || op == 0x90 && rex != 0 {
			return refused
		}
		return emulated
	case op&0xf8 == 0x50 && len(prefixes) == 0 && (rex == 0 || rex == 0x41):
		return emulated
	case op == 0xcc, op == 0xcd, op == 0xcf, op == 0xf1, op == 0xf4, op == 0xfa, op == 0xfb, op == 0x8e,
		op&0xfc == 0x6c, op&0xf4 == 0xe4:
		return refused
	}
	return stepped
}

func describeX86(in *inst, decoded *x86.Inst) {
	if decoded.IsDirect() {
		in.operand = operand{known: true, offset: decoded.Target(in.addr)}
		if decoded.IsJcc() {
			in.writes = 0
		}
		return
	}
	first, second := decoded.Args[0], decoded.Args[1]
	switch decoded.Op {
	case x86asm.JMP, x86asm.CALL:
		in.operand = operandX86(first, in.end)
	case x86asm.NOP:
		in.writes, in.isCopy = 0, true
	case x86asm.CMP, x86asm.TEST, x86asm.BT, x86asm.PREFETCHT0, x86asm.PREFETCHNTA, x86asm.PREFETCHW:
		in.writes = 0
	case x86asm.MOV, x86asm.LEA:
		in.writes = writtenX86(first)
		in.isCopy = decoded.Op == x86asm.MOV && registerX86(first) != 0
		if in.isCopy && decoded.DataSize == 64 {
			in.source = registerX86(second)
		}
		if _, fromMemory := second.(x86asm.Mem); fromMemory {
			in.operand = operandX86(second, in.end)
			in.operand.loaded = decoded.Op == x86asm.MOV
		}
	case x86asm.ADD:
		in.writes = writtenX86(first)
		in.isSum = registerX86(second) != 0
	case x86asm.XOR:
		in.writes, in.isCopy = writtenX86(first), first == second
	case x86asm.MOVZX, x86asm.MOVSX, x86asm.MOVSXD, x86asm.SUB, x86asm.AND, x86asm.OR, x86asm.NOT, x86asm.NEG,
		x86asm.INC, x86asm.DEC, x86asm.SHL, x86asm.SHR, x86asm.SAR, x86asm.BSF, x86asm.BSR, x86asm.LZCNT, x86asm.TZCNT,
		x86asm.MOVAPS, x86asm.MOVUPS, x86asm.MOVQ, x86asm.PXOR, x86asm.XORPS:
		in.writes = writtenX86(first)
	case x86asm.MUL:
		in.writes = rax | rdx
	case x86asm.POP:
		in.writes = writtenX86(first) | rsp
	}
}

func operandX86(arg x86asm.Arg, next uint64) operand {
	switch arg := arg.(type) {
	case x86asm.Reg:
		return operand{known: true, base: registerX86(arg)}
	case x86asm.Mem:
		if arg.Base == x86asm.RIP && arg.Segment == 0 {
			return operand{known: true, offset: next + uint64(int32(arg.Disp)), loaded: true}
		}
	}
	return operand{}
}

func writtenX86(arg x86asm.Arg) registers {
	if mem, ok := arg.(x86asm.Mem); ok && mem.Base != x86asm.RSP {
		return allRegisters
	}
	return registerX86(arg)
}

// registerX86 returns the general register of which arg is a part, if any.
func registerX86(arg x86asm.Arg) registers {
	switch reg, _ := arg.(x86asm.Reg); {
	case reg >= x86asm.AL && reg <= x86asm.BL:
		return 1 << (reg - x86asm.AL)
	case reg >= x86asm.AH && reg <= x86asm.R15B:
		return 1 << (reg - x86asm.AH)
	case reg >= x86asm.AX && reg <= x86asm.R15:
		return 1 << ((reg - x86asm.AX) % 16)
	}
	return 0
}

func branchesX86(code []byte, addr uint64, visit func(from, to uint64)) {
	for i := 0; i+6 <= len(code); i++ {
		if !startsBranch[code[i]] {
			continue
		}
		from := addr + uint64(i)
		switch code[i] {
		case 0xe8, 0xe9:
			visit(from, from+5+uint64(int32(binary.LittleEndian.Uint32(code[i+1:]))))
		case 0xeb:
			visit(from, from+2+uint64(int8(code[i+1])))
		case 0x0f:
			if code[i+1]&0xf0 == 0x80 {
				visit(from, from+6+uint64(int32(binary.LittleEndian.Uint32(code[i+2:]))))
			}
		}
	}
}

var startsBranch = [256]bool{0xe8: true, 0xe9: true, 0xeb: true, 0x0f: true}
