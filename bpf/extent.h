// Which parts of memory a sample copies as its stack. BPF and the inline hook both include this,
// after defining INLINE and the kernel's integer types.
#pragma once

enum { MAX_STACK_BYTES = 256 << 10 };

// A copy starts at the stack pointer, and may have a second, far part: the stack that a signal
// interrupted or that a recipe named, or else the end of a stack that is too large to copy whole.
struct extent {
  __u64 bytes, far_start, far_bytes;
};

// Cuts an extent down to what a copy holds, with room to round both parts to pages.
INLINE void fit_extent(struct extent *e, __u64 sp) {
  enum { ROOM = MAX_STACK_BYTES - 3 * 4096, LEAST_FAR_BYTES = 120 << 10 };
  if (e->bytes > ROOM && !e->far_bytes) {
    e->far_start = sp + e->bytes - LEAST_FAR_BYTES;
    e->far_bytes = LEAST_FAR_BYTES;
  }
  if (e->far_bytes && e->bytes > ROOM - LEAST_FAR_BYTES) e->bytes = ROOM - LEAST_FAR_BYTES;
  if (e->far_bytes > ROOM - e->bytes) e->far_bytes = ROOM - e->bytes;
}

// The kernel puts a ucontext near the top of an alternate signal stack, below as much other state
// as the CPU has. It is aligned to CONTEXT_STEP, and names that stack at CONTEXT_STACK.
#if defined(__x86_64__) || defined(__TARGET_ARCH_x86)
enum { CONTEXT_LEAST_DEPTH = 960, CONTEXT_STEP = 64, CONTEXT_SP = 160 };
#else
enum { CONTEXT_LEAST_DEPTH = 4560, CONTEXT_STEP = 16, CONTEXT_SP = 432 };
#endif
enum { CONTEXT_STACK = 16, CONTEXT_PLACES = 192 };

INLINE __u64 highest_context(__u64 top) {
  return (top - CONTEXT_LEAST_DEPTH) & -(__u64)CONTEXT_STEP;
}
