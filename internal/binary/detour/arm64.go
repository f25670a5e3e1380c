package detour

import (
	"errors"
	"iter"
)

const (
	instBytes = 4

	btiC    = 0xd503245f
	btiJC   = 0xd50324df
	paciasp = 0xd503233f
	pacibsp = 0xd503237f
	svc0    = 0xd4000001
	brk5    = 0xd42000a0
	// authenticates turns paciasp into autiasp, and pacibsp into autibsp.
	authenticates = 0x80

	opB        = 0x14000000
	opBL       = 0x94000000
	opADR      = 0x10000000
	opLoadHere = 0x58000000 // ldr Xt, label
	opBR       = 0xd61f0000

	opMove       = 0x2a0003e0 // mov Rd, Rm
	opPushPair   = 0xa98003e0 // stp Xt, Xu, [sp, #n]!
	opLowerStack = 0xd10003ff // sub sp, sp, #n
	opRaiseStack = 0x910003ff // add sp, sp, #n
)

// arm64Code is code being assembled for a known address.
type arm64Code struct {
	start uint64
	bytes []byte
	err   error
}

func (c *arm64Code) here() uint64 { return c.start + uint64(len(c.bytes)) }

func (c *arm64Code) add(inst uint32) { c.bytes = byteOrder.AppendUint32(c.bytes, inst) }

func (c *arm64Code) jump(target uint64) {
	distance := int64(target-c.here()) / instBytes
	if !fits(distance, 26) {
		c.err = errTooFar
	}
	c.add(opB | uint32(distance)&(1<<26-1))
}

// load sets a register to a constant, which it jumps over.
func (c *arm64Code) load(register uint32, value uint64) {
	c.add(opLoadHere | 2<<5 | register)
	c.add(opB | 3)
	c.bytes = byteOrder.AppendUint64(c.bytes, value)
}

func signedField(inst uint32, shift, bits int) int64 {
	return int64(inst) << (64 - shift - bits) >> (64 - bits)
}

// branchField returns where a direct branch keeps its distance; bits is 0 for any other instruction.
func branchField(inst uint32) (shift, bits int) {
	switch {
	case inst&0x7c000000 == opB: // b, bl
		return 0, 26
	case inst&0xff000000 == 0x54000000, inst&0x7e000000 == 0x34000000: // b.cond, cbz, cbnz
		return 5, 19
	case inst&0x7e000000 == 0x36000000: // tbz, tbnz
		return 5, 14
	}
	return 0, 0
}

func branchesARM64(code []byte, addr uint64) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for i := 0; i+instBytes <= len(code); i += instBytes {
			inst := byteOrder.Uint32(code[i:])
			if shift, bits := branchField(inst); bits > 0 && !yield(addr+uint64(i)+uint64(instBytes*signedField(inst, shift, bits))) {
				return
			}
		}
	}
}

func preludeARM64(code []byte) prelude {
	if len(code) < instBytes {
		return prelude{}
	}
	const lastScratch = 15
	undoneBy := func(inst uint32) []byte { return byteOrder.AppendUint32(nil, inst) }
	inst := byteOrder.Uint32(code)
	to, from := inst&0x1f, inst>>16&0x1f
	switch pushed := -8 * signedField(inst, 15, 7); {
	case inst == btiC || inst == btiJC:
		return prelude{length: instBytes, landingPad: true}
	case inst == paciasp || inst == pacibsp:
		return prelude{length: instBytes, undo: undoneBy(inst | authenticates), landingPad: true}
	case inst&0xffc003e0 == opPushPair && pushed > 0:
		return prelude{length: instBytes, undo: undoneBy(opRaiseStack | uint32(pushed)<<10)}
	case inst&0xff8003ff == opLowerStack:
		return prelude{length: instBytes, undo: undoneBy(inst&^opLowerStack | opRaiseStack)}
	case inst&0x1f000000 == opADR && to <= lastScratch, inst&0x7fe0ffe0 == opMove && to <= lastScratch && to != from:
		return prelude{length: instBytes}
	}
	return prelude{}
}

func divertARM64(f Function, kept prelude, destination, trampoline uint64) (*Detour, error) {
	start := uint64(kept.length)
	end, patch := start+instBytes, arm64Code{start: f.Addr + start}
	if f.Size < end {
		return nil, errTooShort
	}
	for target := range branchesARM64(f.Code[:f.Size], 0) {
		if 0 < target && target < end {
			return nil, errLoop
		}
	}
	d := &Detour{At: patch.start, Original: f.Code[start:end], Undo: kept.undo}
	code := arm64Code{start: trampoline}
	for offset := uint64(0); offset < end; offset += instBytes {
		code.move(byteOrder.Uint32(f.Code[offset:]), f.Addr+offset)
	}
	code.jump(f.Addr + end)
	patch.jump(destination)
	d.Patch, d.Trampoline = patch.bytes, code.bytes
	return d, errors.Join(code.err, patch.err)
}

// move adds code that does here what an instruction did at addr.
func (c *arm64Code) move(inst uint32, addr uint64) {
	const register, linkRegister = 0x1f, 30
	switch shift, bits := branchField(inst); {
	case bits > 0:
		if inst&0xfc000000 == opBL {
			c.load(linkRegister, addr+instBytes)
		} else if bits < 26 {
			// The same condition leads to a far jump, which the other case skips.
			c.add(inst&^((1<<bits-1)<<shift) | 2<<shift)
			c.add(opB | 2)
		}
		c.jump(addr + uint64(instBytes*signedField(inst, shift, bits)))
	case inst&0x1f000000 == opADR:
		distance := uint64(signedField(inst, 5, 19)<<2 | int64(inst>>29&3))
		if isPage := inst>>31 == 1; isPage {
			addr, distance = addr&^0xfff, distance<<12
		}
		c.load(inst&register, addr+distance)
	case inst&0x3b000000 == 0x18000000, inst&0xfe200000 == 0xd6200000, inst == svc0:
		c.err = errors.New("it starts with a load of a literal, an indirect call or a system call, which cannot be moved")
	default:
		c.add(inst)
	}
}

func stubARM64(at, context, target uint64) []byte {
	const x16, x17 = 16, 17
	code, distance := arm64Code{start: at}, uint32(context-at)
	code.add(opADR | distance&3<<29 | distance>>2&(1<<19-1)<<5 | x17)
	if fits(int64(target-code.here()), 28) {
		code.jump(target)
		return code.bytes
	}
	code.add(opLoadHere | 2<<5 | x16)
	code.add(opBR | x16<<5)
	return byteOrder.AppendUint64(code.bytes, target)
}
