// Finds the hooked call, if any, inside which the allocator makes another.
//
// A flag in the thread cannot tell: a call may be left by longjmp or an exception, or wait while
// other fibers run, and return on another thread. So a call puts its mark, the address of its
// frame, in a callee-saved register, which every such switch saves and restores. The thread has a
// copy, for when the allocator has moved that register to the stack, but the copy may be stale.
#pragma once
#include "stack.h"
#include "threads.h"

// The frame at a mark. The fast paths make only the first word.
struct call {
  struct thread *thread;
  const word *return_slot;
  word return_address;
  word inner_start, inner_end;  // of a WATCHED call: the last block that an inner one gave
  word seal;
};

// No two stacks with a guard page between them come this near.
#define SAME_STACK_BYTES 4096
// Small, as a saved mark outlives a longjmp until something overwrites it.
#define SAVED_MARK_BYTES 1024

// What the entry code saw of a call.
struct caller {
  word sp;  // where the return address is
  word mark_register;
};

struct result {
  word first, second;
};

// Calls the function with eight arguments, and with the mark in its register.
extern __attribute__((visibility("hidden"))) struct result call_marked(const word *args,
                                                                       word function, word mark);

// In the register, a mark is reversed so that no value of the program's looks like one.
static inline word reversed(word mark) { return __builtin_bswap64(mark); }

static inline struct call *frame_of(word mark) { return (struct call *)(mark & ~MARK_FLAGS); }

static inline word seal_of(const struct call *call) {
  return reversed((word)call) * THREAD_HASH ^ call->inner_start ^ reversed(call->inner_end);
}

// Once a call has been left, the next from the same frame overwrites its return address. Its stack
// may also have been unmapped since.
static bool is_intact(word mark, const struct thread *t, word sp) {
  const struct call *call = frame_of(mark);
  word frame_bytes = mark & MARK_WHOLE ? sizeof *call : sizeof call->thread;
  if (!can_read_up_to(sp, (word)call + frame_bytes - 1) || call->thread != t) return false;
  if (!(mark & MARK_WHOLE)) return true;
  bool near = (word)call->return_slot - mark < SAVED_MARK_BYTES;
  return near && can_read_up_to(sp, (word)(call->return_slot + 1) - 1) &&
         *call->return_slot == call->return_address;
}

static bool is_saved_below(word mark, word sp) {
  for (const word *slot = (word *)sp; slot < (word *)frame_of(mark); slot++) {
    if (*slot == reversed(mark)) return true;
  }
  return false;
}

// Returns the mark of the enclosing call, or 0.
static inline word enclosing_call(const struct thread *t, struct caller caller) {
  word mark = reversed(caller.mark_register), copy = LOAD(t->mark);
  if (mark - caller.sp < SAME_STACK_BYTES || (mark == copy && mark > caller.sp)) return mark;
  if (copy - caller.sp >= SAVED_MARK_BYTES || !is_intact(copy, t, caller.sp)) return 0;
  // The fast path for operator new leaves the register alone.
  return (copy & MARK_FLAGS) == MARK_NOTHROW || is_saved_below(copy, caller.sp) ? copy : 0;
}

static inline bool has_made_the_draw(word mark) {
  return mark && !(mark & (MARK_NOTHROW | MARK_WATCHED));
}

// Tells a WATCHED call of a block that has had its draw. The seal shows that the frame is still
// ours.
static void note_inner_block(word mark, word block, word size) {
  struct call *outer = frame_of(mark);
  if (!(mark & MARK_WATCHED) || outer->seal != seal_of(outer)) return;
  outer->inner_start = block, outer->inner_end = block + size;
  outer->seal = seal_of(outer);
}
