package sigstate

import "golang.org/x/arch/x86/x86asm"

// findFirstGlobal returns the first RIP-relative operand in code, which is loaded at pc.
func findFirstGlobal(code []byte, pc uintptr) (address uintptr, found bool) {
	for offset := 0; offset < len(code); {
		inst, err := x86asm.Decode(code[offset:], 64)
		if err != nil {
			return 0, false
		}
		offset += inst.Len
		for _, arg := range inst.Args {
			if operand, ok := arg.(x86asm.Mem); ok && operand.Base == x86asm.RIP {
				return pc + uintptr(offset) + uintptr(int32(operand.Disp)), true
			}
		}
	}
	return 0, false
}
