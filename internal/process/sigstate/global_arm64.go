package sigstate

import (
	"encoding/binary"

	"golang.org/x/arch/arm64/arm64asm"
)

// findFirstGlobal returns the address that the first ADRP in code forms with the ADD or the 64-bit
// LDR after it. The code is loaded at pc.
func findFirstGlobal(code []byte, pc uintptr) (address uintptr, found bool) {
	const (
		instBytes, pageMask   = 4, 0xfff
		opcodeMask            = 0xffc00000
		addOpcode, loadOpcode = 0x91000000, 0xf9400000
	)
	for offset := 0; offset+2*instBytes <= len(code); offset += instBytes {
		inst, err := arm64asm.Decode(code[offset:])
		if err != nil || inst.Op != arm64asm.ADRP {
			continue
		}
		page := (pc+uintptr(offset))&^pageMask + uintptr(inst.Args[1].(arm64asm.PCRel))
		next := binary.LittleEndian.Uint32(code[offset+instBytes:])
		immediate := uintptr(next >> 10 & pageMask)
		if next&opcodeMask == loadOpcode {
			return page + 8*immediate, true
		}
		return page + immediate, next&opcodeMask == addOpcode
	}
	return 0, false
}
