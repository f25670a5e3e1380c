#include "textflag.h"

TEXT ·emulated(SB), NOSPLIT|NOFRAME, $0-0
	BYTE $0xeb; BYTE $0x00 // jmp to the next instruction
	RET

TEXT ·stepped(SB), NOSPLIT|NOFRAME, $0-0
	XORL AX, AX
	RET

TEXT failing<>(SB), NOSPLIT|NOFRAME, $0-0
	BYTE $0xeb; BYTE $0x00
	XORL AX, AX
	RET

// The runtime never walks or moves a stack inside assembly, so the return probe is safe here.
TEXT ·callFailing(SB), NOSPLIT, $0-0
	MOVQ $0x40000000, DI // always sampled
	CALL failing<>(SB)
	RET

TEXT ·addresses(SB), NOSPLIT, $0-24
	LEAQ ·emulated(SB), AX
	MOVQ AX, emulated+0(FP)
	LEAQ ·stepped(SB), AX
	MOVQ AX, stepped+8(FP)
	LEAQ failing<>(SB), AX
	MOVQ AX, failing+16(FP)
	RET
