package detour

import (
	"errors"
	"fmt"
	"iter"
	"slices"

	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/binary/x86"
)

const (
	jumpBytes = 5
	jumpNear  = 0xe9
	int3      = 0xcc
)

// x86Code is code being assembled for a known address.
type x86Code struct {
	start uint64
	bytes []byte
	err   error
}

func (c *x86Code) here() uint64 { return c.start + uint64(len(c.bytes)) }

// relative adds an instruction whose 32-bit distance to target comes between head and tail.
func (c *x86Code) relative(head []byte, target uint64, tail ...byte) {
	distance := int64(target - c.here() - uint64(len(head)+4+len(tail)))
	if !fits(distance, 32) {
		c.err = errTooFar
	}
	c.bytes = append(byteOrder.AppendUint32(append(c.bytes, head...), uint32(distance)), tail...)
}

func (c *x86Code) jump(target uint64) { c.relative([]byte{jumpNear}, target) }

// JumpX86 returns a jump from the address at to a target within Reach.
func JumpX86(at, target uint64) []byte {
	code := x86Code{start: at}
	code.jump(target)
	return code.bytes
}

func preludeX86(code []byte) prelude {
	inst, err := x86.Decode(code)
	if err != nil {
		return prelude{} // divertX86 reports it
	}
	raiseStack := func(bytes uint32) []byte { // lea bytes(%rsp), %rsp
		return byteOrder.AppendUint32([]byte{0x48, 0x8d, 0xa4, 0x24}, bytes)
	}
	register, _ := inst.Args[0].(x86asm.Reg)
	amount, isConstant := inst.Args[1].(x86asm.Imm)
	switch {
	case inst.LandingPad:
		return prelude{length: inst.Len, landingPad: true}
	case inst.Op == x86asm.PUSH && x86asm.RAX <= register && register <= x86asm.R15:
		return prelude{length: inst.Len, undo: raiseStack(8)}
	case inst.Op == x86asm.SUB && register == x86asm.RSP && isConstant:
		return prelude{length: inst.Len, undo: raiseStack(uint32(amount))}
	case inst.Op == x86asm.CMP || inst.Op == x86asm.TEST || inst.Op == x86asm.NOP, fillsScratchRegister(inst):
		return prelude{length: inst.Len}
	}
	return prelude{}
}

// widen returns the 64-bit register of which r is the whole or the low half, and else 0.
func widen(r x86asm.Reg) x86asm.Reg {
	switch {
	case x86asm.EAX <= r && r <= x86asm.R15L:
		return r - x86asm.EAX + x86asm.RAX
	case x86asm.RAX <= r && r <= x86asm.R15:
		return r
	}
	return 0
}

// fillsScratchRegister reports whether inst only overwrites a register that callers do not keep,
// with a value that does not depend on it.
func fillsScratchRegister(inst x86.Inst) bool {
	to, _ := inst.Args[0].(x86asm.Reg)
	scratch := []x86asm.Reg{x86asm.RAX, x86asm.RCX, x86asm.RDX, x86asm.RSI, x86asm.R8, x86asm.R9, x86asm.R10, x86asm.R11}
	if to = widen(to); !slices.Contains(scratch, to) {
		return false
	}
	copies := inst.Op == x86asm.MOV || inst.Op == x86asm.LEA
	switch from := inst.Args[1].(type) {
	case x86asm.Reg:
		return copies && widen(from) != to || inst.Op == x86asm.XOR && widen(from) == to
	case x86asm.Mem:
		return copies && widen(from.Base) != to && widen(from.Index) != to
	}
	return copies
}

func divertX86(f Function, kept prelude, destination, trampoline uint64) (*Detour, error) {
	start := kept.length
	d := &Detour{At: f.Addr + uint64(start), Undo: kept.undo, Moved: map[uint64]uint64{}}
	if err := checkBranches(f, d.At); err != nil {
		return nil, err
	}
	code, offset := x86Code{start: trampoline}, 0
	if kept.landingPad {
		offset = start
	}
	for offset < start+jumpBytes {
		inst, err := x86.Decode(f.Code[offset:])
		isPadding := err == nil && (inst.Op == x86asm.NOP && !inst.LandingPad || f.Code[offset] == int3)
		switch inside := uint64(offset) < f.Size; {
		case !inside && !isPadding:
			return nil, errTooShort
		case err != nil:
			return nil, undecodable(f, offset, err)
		case inside:
			addr := f.Addr + uint64(offset)
			if offset > start {
				d.Moved[addr] = code.here()
			}
			if err := code.move(inst, f.Code[offset:offset+inst.Len], addr); err != nil {
				return nil, err
			}
		}
		offset += inst.Len
	}
	code.jump(f.Addr + uint64(offset))
	patch := x86Code{start: d.At, err: code.err}
	patch.jump(destination)
	d.Patch, d.Original, d.Trampoline = patch.bytes, f.Code[start:start+jumpBytes], code.bytes
	return d, patch.err
}

// checkBranches fails if the function may branch to the middle of a patch, or to its start when
// that is not the entry. Whatever follows an unknown instruction may.
func checkBranches(f Function, patch uint64) error {
	for offset := 0; uint64(offset) < f.Size; {
		inst, err := x86.Decode(f.Code[offset:])
		if err != nil {
			return undecodable(f, offset, err)
		}
		if target := inst.Target(f.Addr + uint64(offset)); inst.IsDirect() && f.Addr < target && target < patch+jumpBytes {
			return errLoop
		}
		offset += inst.Len
	}
	return nil
}

func undecodable(f Function, offset int, err error) error {
	return fmt.Errorf("its code at +%d (% .6x) cannot be decoded: %w", offset, f.Code[offset:], err)
}

func farBranchesX86(code []byte, addr uint64) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for i := 0; i+jumpBytes <= len(code); i++ {
			callOrJump, conditional := code[i]&0xfe == 0xe8, code[i]&0xf0 == 0x80 && i > 0 && code[i-1] == 0x0f
			if (callOrJump || conditional) && !yield(addr+uint64(i+jumpBytes)+uint64(int32(byteOrder.Uint32(code[i+1:])))) {
				return
			}
		}
	}
}

// move adds code that does here what an instruction did at addr.
func (c *x86Code) move(inst x86.Inst, raw []byte, addr uint64) error {
	target := inst.Target(addr)
	switch {
	case inst.Flow == x86.Jump:
		c.jump(target)
	case inst.Flow == x86.Call:
		// Push the original return address, which unwinders know.
		c.relative([]byte{0xff, 0x35}, c.here()+6+jumpBytes)
		c.jump(target)
		c.bytes = byteOrder.AppendUint64(c.bytes, addr+uint64(inst.Len))
	case inst.IsJcc():
		c.relative([]byte{0x0f, 0x80 | inst.Opcode&0xf}, target)
	case inst.LandingPad:
		return errors.New("an indirect branch may land in its first instructions")
	case inst.Encoding == x86.Legacy && inst.Op == 0:
		return fmt.Errorf("it starts with an instruction that is not known (% x)", raw)
	case inst.Flow != x86.Next && inst.Flow != x86.Return && inst.Flow != x86.IndirectJump:
		return fmt.Errorf("it starts with %v, which cannot be moved", inst.Op)
	case inst.RIPOffset != 0:
		c.relative(raw[:inst.RIPOffset], target, raw[inst.RIPOffset+4:]...)
	default:
		c.bytes = append(c.bytes, raw...)
	}
	return nil
}

func stubX86(at, context, target uint64) []byte {
	code := x86Code{start: at}
	code.relative([]byte{0x4c, 0x8d, 0x1d}, context) // lea context(%rip), %r11
	if fits(int64(target-code.here()-jumpBytes), 32) {
		code.jump(target)
		return code.bytes
	}
	code.relative([]byte{0xff, 0x25}, code.here()+6) // jmp *0(%rip)
	return byteOrder.AppendUint64(code.bytes, target)
}
