// Cases for the planner. A label NAME.at marks where the probe of NAME belongs, and labels that
// start with exit., argument_exit. and inner. mark all the other sites.
#define FUNCTION(name) .type name, @function; name:
#define ENTRY(name) .globl name; FUNCTION(name)
#define END(name) .size name, . - name
	.text

ENTRY(alloc_after_endbr)
	endbr64
	test %rdi, %rdi
alloc_after_endbr.at:
	push %r12
	pop %r12
exit.1:	ret
END(alloc_after_endbr)

ENTRY(alloc_stack_moves)
alloc_stack_moves.at:
	sub $8, %rsp
	jz 1f
1:	add $8, %rsp
exit.2:	ret
END(alloc_stack_moves)

ENTRY(free_stack_moves)
	sub $8, %rsp
free_stack_moves.at:
	jz 1f
1:	add $8, %rsp
	ret
END(free_stack_moves)

ENTRY(free_argument_lost)
free_argument_lost.at:
	mov %edi, %esi
	mov $1, %dil
	jz 1f
1:	ret
END(free_argument_lost)

ENTRY(alloc_argument_moves)
	mov %rdi, %rax
	xor %edi, %edi
	mov %rax, %rdx
alloc_argument_moves.at:
	jz exit.3
exit.3:	ret
END(alloc_argument_moves)

ENTRY(alloc_loops)
alloc_loops.at:
	xor %eax, %eax
2:	inc %eax
	jz 1f
exit.4:	ret
1:	jmp cold_part
END(alloc_loops)
FUNCTION(cold_part)
	jnz 2b
exit.5:	ret
END(cold_part)

ENTRY(free_publishes)
free_publishes.at:
	movb $0, -1(%rdi)
	jz 1f
1:	ret
END(free_publishes)

ENTRY(free_calls)
	sub $8, %rsp
free_calls.at:
	call free_publishes@PLT
	add $8, %rsp
	ret
END(free_calls)

ENTRY(free_refused_start)
	lock incl (%rdi)
	ret
END(free_refused_start)

ENTRY(free_padded_start)
	cs nopw (%rax, %rax)
free_padded_start.at:
	mov (%rdi), %rax
	vzeroupper
	ret
END(free_padded_start)

// Bytes that look like returns lie in an immediate, and after a call that does not come back.
ENTRY(alloc_decoys)
alloc_decoys.at:
	push %rbx
	mov $0xc3c3c3c3, %eax
	shlx %rax, 0x3c3c3c3(%rbx), %rcx
	vpshufd $0xc3, %ymm0, %ymm1
	vmovdqu64 0xc3(%rax, %rbx), %zmm1
	vzeroupper
	jz 1f
	pop %rbx
exit.6:	rep ret
1:	call dies
END(alloc_decoys)
	.byte 0xc3
dies:	ud2

ENTRY(alloc_switch)
	cmp $2, %edi
alloc_switch.at:
	ja exit.7
	lea 4f(%rip), %rdx
	movslq (%rdx, %rdi, 4), %rax
	add %rdx, %rax
	jmp *%rax
exit.7:	ret
exit.8:	ret
	ret
3:	jmp unsized
END(alloc_switch)
	.section .rodata
4:	.long exit.7 - 4b, exit.8 - 4b, 3b - 4b, exit.8 + 1 - 4b
	.text
unsized:
	jz 1f
exit.9:	ret
1:	call dies
	.byte 0xc3

ENTRY(alloc_zeroes)
	mov %rdi, %rdx
alloc_zeroes.at:
	jz argument_exit.1
argument_exit.1:
	jmp memset@PLT
END(alloc_zeroes)

ENTRY(alloc_forwards)
	endbr64
	mov %rsi, %rdi
	jmp alloc_after_endbr@PLT
END(alloc_forwards)

ENTRY(alloc_jumps)
	inc %rsi
alloc_jumps.at:
	jmp alloc_forwards@PLT
END(alloc_jumps)

ENTRY(alloc_escapes)
alloc_escapes.at:
	jmp *8(%rsi)
END(alloc_escapes)

ENTRY(alloc_nests)
alloc_nests.at:
	push %rbx
	call alloc_after_endbr@PLT
inner.1:
	call *%rbx
inner.2:
	call private_helper
	call shared_helper
	call exported_helper@PLT
	call free_stack_moves@PLT
	pop %rbx
exit.10: ret
END(alloc_nests)

FUNCTION(private_helper)
	call *malloc@GOTPCREL(%rip)
inner.3:
	ret
END(private_helper)

FUNCTION(shared_helper)
	call below_shared_helper
	ret
END(shared_helper)

FUNCTION(below_shared_helper)
	call malloc@PLT
	ret
END(below_shared_helper)

ENTRY(exported_helper)
	call malloc@PLT
	call shared_helper
	ret
END(exported_helper)

	.section .note.GNU-stack, "", @progbits
