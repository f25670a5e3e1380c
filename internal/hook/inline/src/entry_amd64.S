// The ways into the hook on x86-64. Each takes the struct hook in %r11, and leaves the arguments
// and the stack as the real function expects them.
#include "layout.h"

// Turns the thread pointer into the offset of its slot, in %r10.
.macro hash_thread pointer
  imul $THREAD_HASH, \pointer, %r10d
  shr $(32 - THREAD_SLOT_BITS), %r10d
  shl $THREAD_SIZE_BITS, %r10d
.endm

// Leaves the thread's slot in %r10.
.macro find_thread
  mov %fs:0, %rax
  hash_thread %eax
  lea allocprof_threads(%rip), %rax
  add %rax, %r10
  mov %fs:0, %rax
  xor allocprof_epoch(%rip), %rax
  cmp %rax, THREAD_KEY(%r10)
  jne allocprof_enter_any
.endm

.macro find_outermost_thread
  find_thread
  cmpq $0, THREAD_MARK(%r10)
  jne allocprof_enter_any
.endm

.macro take_credit size
  mov THREAD_CREDIT(%r10), %rax
  sub \size, %rax
  jbe allocprof_enter_any
  mov %rax, THREAD_CREDIT(%r10)
.endm

// Asks the filter at %r10 about the block in %rdi.
.macro ask_filter otherwise
  mov %edi, %eax
  shr $FILTER_GRANULE_BITS, %eax
  and $((1 << FILTER_BITS) - 1), %eax
  cmpb $0, (%r10, %rax)
  jne \otherwise
.endm

.macro require_unsampled
  lea allocprof_filter(%rip), %r10
  ask_filter allocprof_enter_any
.endm

.macro save register
  push \register
  .cfi_adjust_cfa_offset 8
.endm

.macro restore register
  pop \register
  .cfi_adjust_cfa_offset -8
.endm

// The register for marks is the one that compilers come to last.
.macro save_mark_register
  save %r15
  .cfi_rel_offset %r15, 0
.endm

.macro restore_mark_register
  restore %r15
  .cfi_restore %r15
.endm

// The mark is at the thread's slot, the first word of a struct call.
.macro call_next
  save_mark_register
  save %r10
  save %r10
  mov %rsp, THREAD_MARK(%r10)
  mov %rsp, %r15
  bswap %r15
  call *HOOK_NEXT(%r11)
  restore %r10
  restore %r10
  restore_mark_register
  movq $0, THREAD_MARK(%r10)
.endm

.macro fast_malloc
  find_thread
  take_credit %rdi
  jmp *HOOK_NEXT(%r11)
.endm

.macro fast_free
  require_unsampled
  jmp *HOOK_NEXT(%r11)
.endm

.macro fast_realloc
  require_unsampled
  find_outermost_thread
  take_credit %rsi
  call_next
  ret
.endm

.macro fast_calloc
  find_outermost_thread
  mov %rdi, %rax
  imul %rsi, %rax
  jo allocprof_enter_any
  cmp THREAD_CREDIT(%r10), %rax
  jae allocprof_enter_any
  sub %rax, THREAD_CREDIT(%r10)
  call_next
  ret
.endm

.macro fast_new
  find_outermost_thread
  cmpq $0, THREAD_INTERVAL(%r10)
  je 1f
  take_credit %rdi
  save %rdi
  save %r11
  save %r10
  lea MARK_NOTHROW(%rsp), %rax
  mov %rax, THREAD_MARK(%r10)
  call *HOOK_NOTHROW(%r11)
  restore %r10
  movq $0, THREAD_MARK(%r10)
  restore %r11
  restore %rdi
  test %rax, %rax
  jz 1f
  ret
1:
  jmp *HOOK_NEXT(%r11)
.endm

.macro find_hook hook
  lea \hook(%rip), %r11
.endm

.macro jump_through offset
  jmp *\offset(%r11)
.endm

.macro load_arguments array
  mov (\array), %rdi
  mov 8(\array), %rsi
  mov 16(\array), %rdx
  mov 24(\array), %rcx
  mov 32(\array), %r8
  mov 40(\array), %r9
.endm

// What is left of malloc's check, given the key in %rax and the table in %r11.
.macro pay_for_malloc otherwise
  cmp %rax, THREAD_KEY(%r11, %r10)
  jne \otherwise
  cmp %rdi, THREAD_CREDIT(%r11, %r10)
  jbe \otherwise
  sub %rdi, THREAD_CREDIT(%r11, %r10)
.endm

// The export malloc fits one line of the cache. Unlike the others, it is sure to have a real function
// once a thread has a key, and that needs no %r11.
.macro exported_malloc hook
  mov %fs:0, %rax
  hash_thread %eax
  lea allocprof_threads(%rip), %r11
  xor allocprof_epoch(%rip), %rax
  pay_for_malloc 1f
  jmp *\hook + HOOK_NEXT(%rip)
1:
  find_hook \hook
  jmp allocprof_enter_any
.endm

#include "entry.inc"

// The same two checks, which template.go copies in front of a diverted function. It fills in the
// addresses, and puts the way to the hook 16 bytes before the start.
.macro template name
  .globl \name
  .protected \name
  .type \name, @object
1:
  .zero 16
\name:
.endm

  .section .rodata.templates, "a"
template allocprof_template_malloc
  mov %fs:0, %r11
  hash_thread %r11d
  movabs 0x1111111111111111, %rax
  xor %r11, %rax
  movabs $0x2222222222222222, %r11
  pay_for_malloc 1b
  .size allocprof_template_malloc, . - allocprof_template_malloc

template allocprof_template_free
  movabs $0x3333333333333333, %r10
  ask_filter 1b
  .size allocprof_template_free, . - allocprof_template_free

// Calls dispatch with a struct entry, whose last word is the return address.
  .text
  .p2align 6
function allocprof_enter_any, protected
  sub $ENTRY_BYTES, %rsp
  .cfi_adjust_cfa_offset ENTRY_BYTES
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  mov %rdx, 16(%rsp)
  mov %rcx, 24(%rsp)
  mov %r8, 32(%rsp)
  mov %r9, 40(%rsp)
  mov ENTRY_BYTES + 8(%rsp), %rax
  mov ENTRY_BYTES + 16(%rsp), %r10
  mov %rax, 48(%rsp)
  mov %r10, 56(%rsp)
  mov %rbx, 64(%rsp)
  mov %rbp, 72(%rsp)
  mov %r12, 80(%rsp)
  mov %r13, 88(%rsp)
  mov %r14, 96(%rsp)
  mov %r15, 104(%rsp)
  mov %r11, ENTRY_HOOK(%rsp)
  mov %rsp, %rdi
  mov %r11, %rsi
  mov %r15, %rdx
  call dispatch
  test %rax, %rax
  jnz 1f
  mov (%rsp), %rax
  mov 8(%rsp), %rdx
  add $ENTRY_BYTES, %rsp
  .cfi_adjust_cfa_offset -ENTRY_BYTES
  ret
1:
  .cfi_adjust_cfa_offset ENTRY_BYTES
  load_arguments %rsp
  mov ENTRY_HOOK(%rsp), %r11
  add $ENTRY_BYTES, %rsp
  .cfi_adjust_cfa_offset -ENTRY_BYTES
  jmp *%rax
end allocprof_enter_any

function call_marked, hidden
  save_mark_register
  mov %rdx, %r15
  bswap %r15
  mov %rdi, %r10
  mov %rsi, %rax
  save 56(%r10)
  save 48(%r10)
  load_arguments %r10
  call *%rax
  add $16, %rsp
  .cfi_adjust_cfa_offset -16
  restore_mark_register
  ret
end call_marked
