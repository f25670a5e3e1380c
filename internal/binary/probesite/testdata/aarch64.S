// Cases for the planner, labelled as in x86_64.S.
#define FUNCTION(name) .type name, %function; name:
#define ENTRY(name) .globl name; FUNCTION(name)
#define END(name) .size name, . - name
	.arch armv8.5-a
	.text

ENTRY(alloc_after_bti)
	bti c
	mrs x1, tpidr_el0
	cmp x0, #16
alloc_after_bti.at:
	b.hi exit.1
exit.1:	ret
END(alloc_after_bti)

ENTRY(alloc_signs)
alloc_signs.at:
	paciasp
	cbz x0, 1f
1:	autiasp
exit.2:	ret
END(alloc_signs)

ENTRY(alloc_stack_moves)
alloc_stack_moves.at:
	stp x19, x20, [sp, #-16]!
	cbz x0, 1f
1:	ldp x19, x20, [sp], #16
exit.3:	ret
END(alloc_stack_moves)

ENTRY(free_stack_moves)
	paciasp
	stp x29, x30, [sp, #-16]!
free_stack_moves.at:
	cbz x0, 1f
1:	ldp x29, x30, [sp], #16
	retaa
END(free_stack_moves)

ENTRY(alloc_copies_link)
alloc_copies_link.at:
	mov x9, x30
	cbz x0, exit.4
exit.4:	ret x9
END(alloc_copies_link)

ENTRY(free_argument_lost)
free_argument_lost.at:
	ldr x1, [x0], #8
	cbz x1, 1f
1:	ret
END(free_argument_lost)

ENTRY(alloc_argument_moves)
	mov x2, x0
	mov x0, #1
alloc_argument_moves.at:
	tbz x2, #3, exit.5
exit.5:	ret
END(alloc_argument_moves)

ENTRY(alloc_loops)
alloc_loops.at:
	mov x1, #9
1:	subs x1, x1, #1
	b.ne 1b
	cbz x0, 2f
exit.6:	ret
2:	bl dies
END(alloc_loops)
	ret
dies:	brk #1000

ENTRY(free_publishes)
free_publishes.at:
	sturb wzr, [x0, #-1]
	cbz x1, 1f
1:	ret
END(free_publishes)

ENTRY(free_refused_start)
	ldxr x1, [x0]
	ret
END(free_refused_start)

ENTRY(alloc_switch)
alloc_switch.at:
	adrp x1, 1f
	add x1, x1, :lo12:1f
	ldrb w1, [x1, w0, uxtw]
	adr x2, exit.7
	add x1, x2, w1, sxtb #2
	br x1
exit.7:	ret
exit.8:	ret
END(alloc_switch)
	.section .rodata
1:	.byte 0, 1
	.text

ENTRY(alloc_zeroes)
alloc_zeroes.at:
	cbz x0, argument_exit.1
argument_exit.1:
	b memset
END(alloc_zeroes)

ENTRY(alloc_forwards)
	bti c
	mov x0, x1
	b alloc_after_bti
END(alloc_forwards)

ENTRY(alloc_jumps)
	add x1, x1, #1
alloc_jumps.at:
	b alloc_forwards
END(alloc_jumps)

ENTRY(alloc_escapes)
	ldr x16, [x1, #8]
alloc_escapes.at:
	br x16
END(alloc_escapes)

ENTRY(alloc_nests)
alloc_nests.at:
	stp x29, x30, [sp, #-16]!
	bl alloc_after_bti
inner.1:
	blr x19
inner.2:
	bl private_helper
	bl shared_helper
	bl exported_helper
	bl free_stack_moves
	ldp x29, x30, [sp], #16
exit.9:	ret
END(alloc_nests)

FUNCTION(private_helper)
	bl malloc
inner.3:
	ret
END(private_helper)

FUNCTION(shared_helper)
	bl malloc
	ret
END(shared_helper)

ENTRY(exported_helper)
	bl malloc
	bl shared_helper
	ret
END(exported_helper)

	.section .note.GNU-stack, "", %progbits
