package cpython

import (
	"debug/elf"
	"encoding/binary"
	"iter"

	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/x86"
)

// threadPointer stands for that register's value in a trace.
const threadPointer = 1 << 60

// access is a read of memory. With no bytes, it is the first argument of a call through a pointer.
type access struct {
	address uint64
	bytes   int
}

// branch is one way through a function. A register that is not known is zero.
type branch struct {
	pc        uint64
	registers [32]uint64
}

// tracer follows the few instructions by which a small function makes addresses.
type tracer struct {
	branch
	// global is the only variable that the function uses, so an address that it loads is this one's.
	global   span
	branches []branch
	accesses []access
}

// trace yields what a function reads, on each of its paths and in the functions that it calls.
func trace(file *objfile.File, function uint64, global span) iter.Seq[access] {
	const maxInstructions, maxInstructionBytes = 64, 15
	return func(yield func(access) bool) {
		t := tracer{branch: branch{pc: function}, global: global}
		step := t.stepX86
		if file.ELF.Machine == elf.EM_AARCH64 {
			step = t.stepARM64
		}
		for range maxInstructions {
			t.accesses = t.accesses[:0]
			goesOn := step(file.ReadAddr(t.pc, maxInstructionBytes))
			if len(t.accesses) > 0 && !yield(t.accesses[0]) {
				return
			}
			if !goesOn {
				if len(t.branches) == 0 {
					return
				}
				t.branch, t.branches = t.branches[0], t.branches[1:]
			}
		}
	}
}

// load returns what a register holds after it.
func (t *tracer) load(address uint64, bytes int) uint64 {
	t.accesses = append(t.accesses, access{address, bytes})
	if bytes == 8 && !t.global.has(address) {
		return t.global.start
	}
	return 0
}

func (t *tracer) stepX86(code []byte) (goesOn bool) {
	in, err := x86.Decode(code)
	if err != nil {
		return false
	}
	at := t.pc
	t.pc += uint64(in.Len)
	register := func(arg x86asm.Arg) *uint64 {
		switch r, _ := arg.(x86asm.Reg); {
		case x86asm.RAX <= r && r <= x86asm.R15:
			return &t.registers[r-x86asm.RAX]
		case x86asm.EAX <= r && r <= x86asm.R15L:
			return &t.registers[r-x86asm.EAX]
		}
		return new(uint64)
	}
	switch in.Flow {
	case x86.Next:
	case x86.Branch:
		t.branches = append(t.branches, branch{in.Target(at), t.registers})
		return true
	case x86.Jump, x86.Call:
		t.pc = in.Target(at)
		return true
	case x86.IndirectJump, x86.IndirectCall:
		t.accesses = append(t.accesses, access{address: *register(x86asm.RDI)})
		return false
	default:
		return false
	}
	var value uint64
	for _, arg := range in.Args {
		switch arg := arg.(type) {
		case x86asm.Reg:
			value = *register(arg)
		case x86asm.Imm:
			value = uint64(arg)
		case x86asm.Mem:
			if value = *register(arg.Base) + uint64(int32(arg.Disp)); arg.Base == x86asm.RIP {
				value = in.Target(at)
			}
			if arg.Segment == x86asm.FS && arg.Base == 0 && arg.Disp == 0 {
				value = threadPointer
			} else if in.Op != x86asm.LEA && in.Op != x86asm.NOP {
				value = t.load(value, in.DataSize/8)
			}
		}
	}
	switch in.Op {
	case x86asm.MOV, x86asm.LEA:
		*register(in.Args[0]) = value
	case x86asm.ADD:
		*register(in.Args[0]) += value
	}
	return true
}

func (t *tracer) stepARM64(code []byte) (goesOn bool) {
	if len(code) < 4 {
		return false
	}
	in, at := binary.LittleEndian.Uint32(code), t.pc
	t.pc += 4
	signed := func(from, bits uint32) uint64 { return uint64(int64(in) << (64 - from - bits) >> (64 - bits)) }
	to, base, immediate, sizeLog := &t.registers[in&31], t.registers[in>>5&31], uint64(in>>10&0xfff), in>>30
	switch {
	case in&0x9f000000 == 0x90000000: // adrp
		*to = at&^0xfff + (signed(5, 19)<<2|uint64(in>>29&3))<<12
	case in&0xff800000 == 0x91000000: // add
		*to = base + immediate<<(12*(in>>22&1))
	case in&0xff800000 == 0xd1000000: // sub
		*to = base - immediate<<(12*(in>>22&1))
	case in&0xffe0ffe0 == 0xaa0003e0: // mov
		*to = t.registers[in>>16&31]
	case in&0xffe00000 == 0xd2800000: // mov, of a constant
		*to = uint64(in >> 5 & 0xffff)
	case in&0xffe0fc00 == 0x8b000000: // add, of a register
		*to = base + t.registers[in>>16&31]
	case in&^31 == 0xd53bd040: // mrs tpidr_el0
		*to = threadPointer
	case in&0xbfc00000 == 0xb9400000: // ldr
		*to = t.load(base+immediate<<sizeLog, 1<<sizeLog)
	case in&0xbfe00c00 == 0xb8400000: // ldur
		*to = t.load(base+signed(12, 9), 1<<sizeLog)
	case in&0x7c000000 == 0x14000000: // b, bl
		t.pc = at + signed(0, 26)<<2
	case in&0x7e000000 == 0x34000000 || in&0xff000010 == 0x54000000: // cbz, cbnz, b.cond
		t.branches = append(t.branches, branch{at + signed(5, 19)<<2, t.registers})
	case in&0xffdf0000 == 0xd61f0000: // br, blr
		t.accesses = append(t.accesses, access{address: t.registers[0]})
		return false
	case in&0xffff0000 == 0xd65f0000: // ret
		return false
	}
	return true
}
