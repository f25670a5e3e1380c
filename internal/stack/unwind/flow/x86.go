package flow

import (
	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/binary/x86"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
)

const rbx, rbp, rsp, r12 = 3, 6, 7, 12

// X86 is x86-64 under the System V ABI.
var X86 = &Arch{
	ABI:       cfi.ABI{SP: rsp, FP: rbp, Preserved: 1<<rbx | 1<<rbp | 0xf<<r12},
	link:      none,
	callSizes: []uint64{5, 2, 3, 6, 4, 7},
	step:      1,
	decode:    decodeX86,
}

// x86Columns gives the DWARF numbers of the registers in the order of their encoding.
var x86Columns = [16]uint8{0, 2, 1, rbx, rsp, rbp, 4, 5, 8, 9, 10, 11, r12, 13, 14, 15}

var x86Controls = [...]control{
	x86.Next: next, x86.Syscall: next, x86.Branch: branch, x86.Jump: jump, x86.IndirectJump: indirectJump,
	x86.Call: call, x86.IndirectCall: indirectCall, x86.Return: ret, x86.Trap: trap, x86.Far: trap,
}

// x86Register returns the register that arg is or is part of, or none.
func x86Register(arg x86asm.Arg) (column uint8, whole bool) {
	switch r, _ := arg.(x86asm.Reg); {
	case r >= x86asm.AX && r <= x86asm.R15:
		return x86Columns[(r-x86asm.AX)%16], r >= x86asm.RAX
	case r >= x86asm.SPB && r <= x86asm.R15B:
		return x86Columns[r-x86asm.SPB+4], false
	case r >= x86asm.AL && r <= x86asm.BH:
		return x86Columns[(r-x86asm.AL)%4], false
	}
	return none, false
}

// x86Address understands an operand of the form [register + offset].
func x86Address(arg x86asm.Arg) (base uint8, offset int32, ok bool) {
	m, _ := arg.(x86asm.Mem)
	base, ok = x86Register(m.Base)
	return base, int32(m.Disp), ok && m.Index == 0 && m.Segment == 0
}

func decodeX86(code []byte, at uint64) instruction {
	inst, err := x86.Decode(code)
	if err != nil || inst.Encoding == x86.Legacy && inst.Op == 0 {
		return instruction{} // there is no telling what it does to the stack
	}
	in := instruction{size: uint64(inst.Len), control: x86Controls[inst.Flow], target: inst.Target(at)}
	switch {
	case inst.Encoding != x86.Legacy:
		for i, written := range inst.VectorWrites {
			column, _ := x86Register(written)
			in.effects[i] = effect{forget, column, none, 0}
		}
	case inst.Op == x86asm.NOP && !inst.LandingPad:
		in.control = padding
	case in.control == next:
		in.effects = x86Effects(&inst)
	}
	return in
}

func x86Effects(inst *x86.Inst) [3]effect {
	first, firstWhole := x86Register(inst.Args[0])
	second, secondWhole := x86Register(inst.Args[1])
	switch inst.Op {
	case x86asm.CMP, x86asm.TEST, x86asm.BT, x86asm.DIV, x86asm.IDIV, x86asm.MUL:
		return [3]effect{}
	case x86asm.IMUL:
		if inst.Args[1] == nil {
			return [3]effect{}
		}
	case x86asm.PUSH, x86asm.PUSHFQ:
		return [3]effect{{store, first, rsp, -wordBytes}, {set, rsp, rsp, -wordBytes}}
	case x86asm.POP, x86asm.POPFQ:
		return [3]effect{{set, rsp, rsp, wordBytes}, {load, first, rsp, -wordBytes}}
	case x86asm.LEAVE:
		return [3]effect{{set, rsp, rbp, wordBytes}, {load, rbp, rbp, 0}}
	case x86asm.XCHG, x86asm.XADD:
		return [3]effect{{forget, first, none, 0}, {forget, second, none, 0}}
	case x86asm.ADD, x86asm.SUB:
		if amount, ok := inst.Args[1].(x86asm.Imm); ok && firstWhole {
			if inst.Op == x86asm.SUB {
				amount = -amount
			}
			return [3]effect{{set, first, first, int32(amount)}}
		}
	case x86asm.LEA:
		if base, offset, ok := x86Address(inst.Args[1]); ok && firstWhole {
			return [3]effect{{set, first, base, offset}}
		}
	case x86asm.MOV:
		if firstWhole && secondWhole {
			return [3]effect{{set, first, second, 0}}
		}
		if base, offset, ok := x86Address(inst.Args[1]); ok && firstWhole {
			return [3]effect{{load, first, base, offset}}
		}
		if base, offset, ok := x86Address(inst.Args[0]); ok && secondWhole {
			return [3]effect{{store, second, base, offset}}
		}
	}
	return [3]effect{{forget, first, none, 0}}
}
