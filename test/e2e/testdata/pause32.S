// A 32-bit program that waits for ever.
	.globl _start
_start:	mov $29, %eax  // pause
	int $0x80
	jmp _start
