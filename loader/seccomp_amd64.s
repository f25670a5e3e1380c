#include "go_asm.h"
#include "textflag.h"

#define SYS_rt_sigprocmask 14
#define SYS_clone 56
#define SYS_exit_group 231
#define SIG_SETMASK 2

// Returns its own return address, which a return probe has replaced.
TEXT tested<>(SB), NOSPLIT|NOFRAME, $0-0
	BYTE $0x90 // nop
	MOVQ (SP), AX
	RET

TEXT unprobed<>(SB), NOSPLIT|NOFRAME, $0-0
	MOVQ (SP), AX
	RET

TEXT ·testedAddress(SB), NOSPLIT, $0-8
	LEAQ tested<>(SB), AX
	MOVQ AX, ret+0(FP)
	RET

TEXT ·forkTester(SB), NOSPLIT, $16-32
	MOVQ $-1, 0(SP)
	MOVL $SIG_SETMASK, DI
	LEAQ 0(SP), SI
	LEAQ 8(SP), DX
	MOVL $8, R10
	MOVL $SYS_rt_sigprocmask, AX
	SYSCALL

	// A fork with no exit signal, which a wait for ordinary children passes by.
	XORL DI, DI
	XORL SI, SI
	XORL DX, DX
	XORL R10, R10
	XORL R8, R8
	MOVL $SYS_clone, AX
	SYSCALL
	TESTQ AX, AX
	JZ   child

	MOVQ AX, pid+24(FP)
	MOVL $SIG_SETMASK, DI
	LEAQ 8(SP), SI
	MOVL $8, R10
	MOVL $SYS_rt_sigprocmask, AX
	SYSCALL
	RET

child:
	MOVQ calls_base+0(FP), BX
	MOVQ calls_len+8(FP), R12

next:
	MOVQ  0(BX), AX
	MOVQ  8(BX), DI
	MOVQ  16(BX), SI
	MOVQ  24(BX), DX
	SYSCALL
	MOVQ  AX, DI
	NEGQ  DI
	JGT   exit
	ADDQ  $32, BX
	DECQ  R12
	JNZ   next

	// One instruction calls both functions, so that they differ only by the probe.
	LEAQ unprobed<>(SB), BX
	XORL R12, R12

call:
	CALL  BX
	LEAQ  tested<>(SB), BX
	XCHGQ AX, R12
	TESTQ AX, AX
	JZ    call
	XORL  DI, DI
	CMPQ  AX, R12
	JNE   exit
	MOVL  $const_notArmed, DI

exit:
	MOVL $SYS_exit_group, AX
	SYSCALL
	UD2
