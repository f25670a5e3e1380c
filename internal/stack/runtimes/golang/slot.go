package golang

import (
	"encoding/binary"

	"golang.org/x/arch/x86/x86asm"
)

// tlsSlot is where a thread keeps its current g. The linker chooses it, and a stripped program
// tells it only in its code.
type tlsSlot struct {
	// offset is from the thread pointer. In a library, the word at the address inGOT has it instead.
	offset int64
	inGOT  uint64
}

// slotOnX86 decodes code up to its first load through fs.
func slotOnX86(code []byte, addr uint64) (slot tlsSlot, ok bool) {
	for len(code) > 0 {
		inst, err := x86asm.Decode(code, 64)
		if err != nil {
			break
		}
		code, addr = code[inst.Len:], addr+uint64(inst.Len)
		switch source := inst.Args[1].(type) {
		case x86asm.Imm:
			slot = tlsSlot{offset: int64(source)}
		case x86asm.Mem:
			displacement := int64(int32(source.Disp))
			switch {
			case source.Segment == x86asm.FS && source.Base == 0:
				return tlsSlot{offset: displacement}, true
			case source.Segment == x86asm.FS:
				return slot, slot != tlsSlot{}
			case source.Base == x86asm.RIP:
				slot = tlsSlot{inGOT: addr + uint64(displacement)}
			}
		}
	}
	return slot, false
}

// slotOnARM64 decodes what runtime.load_g puts in x27, before it adds that to the thread pointer.
func slotOnARM64(code []byte, addr uint64) (slot tlsSlot, ok bool) {
	const loadG = 0xf87b681c // ldr x28, [x0, x27]
	var page uint64
	for ; len(code) >= 4; code, addr = code[4:], addr+4 {
		word := binary.LittleEndian.Uint32(code)
		immediate := int64(word>>5&0xffff) << (word >> 21 & 3 * 16)
		switch {
		case word == loadG:
			return slot, slot != tlsSlot{}
		case word&0xff80001f == 0xd280001b: // movz x27
			slot = tlsSlot{offset: immediate}
		case word&0xff80001f == 0xf280001b: // movk x27
			slot.offset |= immediate
		case word&0x9f00001f == 0x9000001b: // adrp x27
			page = addr&^0xfff + uint64(int64(int32(word<<8)>>13<<2|int32(word>>29&3))<<12)
		case word&0xffc003ff == 0xf940037b: // ldr x27, [x27, #offset]
			slot = tlsSlot{inGOT: page + uint64(word>>10&0xfff)*8}
		}
	}
	return slot, false
}
