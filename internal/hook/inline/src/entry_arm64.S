// The ways into the hook on arm64. Each takes the struct hook in x17, and leaves the arguments
// and the stack as the real function expects them.
#include "layout.h"

.macro address register, symbol
  adrp \register, \symbol
  add \register, \register, :lo12:\symbol
.endm

.macro jump_through offset
  ldr x16, [x17, \offset]
  br x16
.endm

// Leaves the thread's slot in x10, and its credit in x12.
.macro find_thread
  mrs x9, tpidr_el0
  ldr w10, =THREAD_HASH
  mul w10, w10, w9
  lsr w10, w10, 32 - THREAD_SLOT_BITS
  address x11, allocprof_threads
  add x10, x11, x10, lsl THREAD_SIZE_BITS
  adrp x11, allocprof_epoch
  ldr x11, [x11, :lo12:allocprof_epoch]
  eor x9, x9, x11
  ldp x11, x12, [x10, THREAD_KEY]
  cmp x9, x11
  b.ne allocprof_enter_any
.endm

.macro find_outermost_thread
  find_thread
  ldr x9, [x10, THREAD_MARK]
  cbnz x9, allocprof_enter_any
.endm

.macro take_credit size
  subs x12, x12, \size
  b.ls allocprof_enter_any
  str x12, [x10, THREAD_CREDIT]
.endm

// Asks the filter about the block in x0.
.macro require_unsampled
  ubfx x9, x0, FILTER_GRANULE_BITS, FILTER_BITS
  address x10, allocprof_filter
  ldrb w9, [x10, x9]
  cbnz w9, allocprof_enter_any
.endm

// Also saves x28, the register for marks, which compilers come to last.
.macro open_frame
  stp x29, x30, [sp, -48]!
  .cfi_def_cfa_offset 48
  .cfi_offset x29, -48
  .cfi_offset x30, -40
  mov x29, sp
  stp x28, x0, [sp, 32]
  .cfi_offset x28, -16
.endm

// Leaves the first argument in x9.
.macro close_frame
  ldp x28, x9, [sp, 32]
  ldp x29, x30, [sp], 48
  .cfi_def_cfa_offset 0
  .cfi_restore x28
  .cfi_restore x29
  .cfi_restore x30
.endm

// Keeps x17. The mark is at the thread's slot, the first word of a struct call.
.macro call_through offset, flags
  open_frame
  stp x10, x17, [sp, 16]
  add x9, sp, 16 + \flags
  str x9, [x10, THREAD_MARK]
  .if \flags == 0
  rev x28, x9
  .endif
  ldr x16, [x17, \offset]
  blr x16
  ldp x10, x17, [sp, 16]
  str xzr, [x10, THREAD_MARK]
  close_frame
.endm

.macro fast_malloc
  find_thread
  take_credit x0
  jump_through HOOK_NEXT
.endm

.macro fast_free
  require_unsampled
  jump_through HOOK_NEXT
.endm

.macro fast_realloc
  require_unsampled
  find_outermost_thread
  take_credit x1
  call_through HOOK_NEXT, 0
  ret
.endm

.macro fast_calloc
  find_outermost_thread
  umulh x9, x0, x1
  cbnz x9, allocprof_enter_any
  mul x9, x0, x1
  take_credit x9
  call_through HOOK_NEXT, 0
  ret
.endm

.macro fast_new
  find_outermost_thread
  ldr x9, [x10, THREAD_INTERVAL]
  cbz x9, 2f
  take_credit x0
  call_through HOOK_NOTHROW, MARK_NOTHROW
  cbz x0, 1f
  ret
1:
  mov x0, x9
2:
  jump_through HOOK_NEXT
.endm

.macro find_hook hook
  address x17, \hook
.endm

.macro exported_malloc hook
  find_hook \hook
  fast_malloc
.endm

#include "entry.inc"

// Calls dispatch with a struct entry, which ends where the caller's frame begins.
#define FRAME_BYTES (16 + ENTRY_BYTES + 8)
  .text
  .p2align 6
function allocprof_enter_any, protected
  stp x29, x30, [sp, -FRAME_BYTES]!
  .cfi_def_cfa_offset FRAME_BYTES
  .cfi_offset x29, -FRAME_BYTES
  .cfi_offset x30, 8 - FRAME_BYTES
  stp x0, x1, [sp, 16]
  stp x2, x3, [sp, 32]
  stp x4, x5, [sp, 48]
  stp x6, x7, [sp, 64]
  stp x19, x20, [sp, 80]
  stp x21, x22, [sp, 96]
  stp x23, x24, [sp, 112]
  stp x25, x26, [sp, 128]
  stp x27, x28, [sp, 144]
  stp x29, x30, [sp, 160]
  stp x17, x30, [sp, 16 + ENTRY_HOOK]
  mov x29, sp
  add x0, sp, 16
  mov x1, x17
  mov x2, x28
  bl dispatch
  mov x16, x0
  ldp x0, x1, [sp, 16]
  cbz x16, 1f
  ldp x2, x3, [sp, 32]
  ldp x4, x5, [sp, 48]
  ldp x6, x7, [sp, 64]
  ldr x17, [sp, 16 + ENTRY_HOOK]
1:
  ldp x29, x30, [sp], FRAME_BYTES
  .cfi_def_cfa_offset 0
  .cfi_restore x29
  .cfi_restore x30
  cbz x16, 2f
  br x16
2:
  ret
end allocprof_enter_any

function call_marked, hidden
  open_frame
  rev x28, x2
  mov x16, x1
  ldp x6, x7, [x0, 48]
  ldp x4, x5, [x0, 32]
  ldp x2, x3, [x0, 16]
  ldp x0, x1, [x0]
  blr x16
  close_frame
  ret
end call_marked
