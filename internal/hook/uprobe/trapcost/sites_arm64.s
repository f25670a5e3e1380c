#include "textflag.h"

TEXT ·emulated(SB), NOSPLIT|NOFRAME, $0-0
	WORD $0x14000001 // branch to the next instruction
	RET

TEXT ·stepped(SB), NOSPLIT|NOFRAME, $0-0
	MOVD $0, R0
	RET

TEXT failing<>(SB), NOSPLIT|NOFRAME, $0-0
	WORD $0x14000001
	MOVD $0, R0
	RET

// The runtime never walks or moves a stack inside assembly, so the return probe is safe here.
TEXT ·callFailing(SB), NOSPLIT, $0-0
	MOVD $0x40000000, R0 // always sampled
	CALL failing<>(SB)
	RET

TEXT ·addresses(SB), NOSPLIT, $0-24
	MOVD $·emulated(SB), R0
	MOVD R0, emulated+0(FP)
	MOVD $·stepped(SB), R0
	MOVD R0, stepped+8(FP)
	MOVD $failing<>(SB), R0
	MOVD R0, failing+16(FP)
	RET
