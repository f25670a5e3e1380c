// The entries that both architectures build from their own macros. Each fast_WAY does what hook.c
// would for a call that is no sample, and leaves any other to allocprof_enter_any.

.macro function name, visibility
  .globl \name
  .ifnb \visibility
  .\visibility \name
  .endif
  .type \name, @function
\name:
  .cfi_startproc
.endm

.macro end name
  .cfi_endproc
  .size \name, . - \name
.endm

// `way` is a shape.Way; `shape` is the tail of struct hook. Until the library has started, every way
// leads to dispatch.
.macro export name, hash, way, shape, nothrow_variants:vararg
  .text
  .p2align 4
  .ifnc \way, any
  .p2align 6
  .endif
function \name
  .ifc \name, malloc
  exported_malloc .Lhook_\name
  .else
  find_hook .Lhook_\name
  .ifc \way, any
  jump_through HOOK_ENTRY
  .else
  fast_\way
  .endif
  .endif
end \name
  .data
.Lhook_\name:
  .quad allocprof_enter_any, allocprof_enter_any, 0, \shape
  .section .rodata.exports, "a"
  .long \hash, .Lname_\name - export_names
  .section .rodata
.Lname_\name:
  .irp text, \name, \nothrow_variants
  .ifnb \text
  .asciz "\text"
  .endif
  .endr
  .byte 0
.endm

// The epoch shares a line of the cache with the first two hooks' pointers.
  .data
  .p2align 6
  .globl allocprof_epoch, allocprof_hooks, hooks_end, exports, export_names
  .protected allocprof_epoch, allocprof_hooks
  .hidden hooks_end, exports, export_names
  .type allocprof_epoch, @object
  .size allocprof_epoch, 8
allocprof_epoch:
  .quad 0
  .type allocprof_hooks, @object
allocprof_hooks:
  .section .rodata.exports, "a"
  .p2align 2
exports:
  .section .rodata
export_names:
#include "exports.inc"
  .data
hooks_end:
  .size allocprof_hooks, . - allocprof_hooks

  .text
.irp way, malloc, free, calloc, realloc, new
  .p2align 6
function allocprof_enter_\way, protected
  fast_\way
end allocprof_enter_\way
.endr

function forward, hidden
  jump_through HOOK_NEXT
end forward
