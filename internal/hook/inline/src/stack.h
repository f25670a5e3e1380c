// Copies a thread's stack. A fault here would kill the process, so the hook reads only what it
// knows to be one stack, and has the kernel read any other, such as a fiber's.
#pragma once
#include "guards.h"
#include "permissions.h"
// After the types that it needs.
#include "../../../../bpf/extent.h"

#define UNKNOWN_STACK_BYTES (60 << 10)
// The kernel leaves at least 128 MiB below the main stack's top unmapped.
#define MAIN_STACK_BYTES (64 << 20)

// What to copy.
struct plan {
  word sp;
  struct extent extent;
  bool known;
  // The alternate signal stack, if sp is on it. The far part is then found in the copy.
  struct span alternate;
};

// glibc and musl both keep the start and size of a thread's mapping side by side in its control
// block, which lies at that mapping's end.
static inline bool spans(const word *pair, word sp, word pointer) {
  enum { MAX_BYTES_ABOVE = 1 << 20 };
  return pair[0] && !(pair[0] % PAGE_BYTES) && pair[0] <= sp && sp < pointer &&
         pair[0] + pair[1] - pointer < MAX_BYTES_ABOVE;
}

static word pair_offset;

// The search stays in the one page that is sure to be mapped.
static bool is_on_own_stack(word sp, word pointer) {
  word offset = LOAD(pair_offset);
  if (offset) return spans((word *)(pointer + offset), sp, pointer);
  word first = pointer + CONTROL_BLOCK_STEP * 2;
  for (word at = first; (at ^ first) < PAGE_BYTES && ((at + 8) ^ first) < PAGE_BYTES;
       at += CONTROL_BLOCK_STEP) {
    if (spans((word *)at, sp, pointer) && ((word *)at)[1] % PAGE_BYTES == 0) {
      return STORE(pair_offset, at - pointer), true;
    }
  }
  return false;
}

// Returns how far it is to the end of the stack, if that is known, or else 0.
static word known_bytes(word sp) {
  word pointer = thread_pointer(), bytes = LOAD(allocprof_stack_top) - sp;
  if (bytes <= MAIN_STACK_BYTES) return bytes;
  if (!is_on_own_stack(sp, pointer)) return 0;
  bytes = pointer - sp;
  return bytes > allocprof_tls_bytes ? bytes - allocprof_tls_bytes : bytes;
}

static word guessed_bytes(word sp) {
  word bytes = thread_pointer() - sp;
  return bytes < MAX_STACK_BYTES ? bytes : UNKNOWN_STACK_BYTES;
}

static struct span alternate_stack(word sp) {
  word stack[3] = {};  // a stack_t
  system_call(SIGALTSTACK, 0, (word)stack, 0, 0);
  return sp - stack[0] < stack[2] ? (struct span){stack[0], stack[2]} : (struct span){};
}

static struct plan plan_stack(word sp) {
  struct plan p = {sp, {known_bytes(sp)}, true};
  if (!p.extent.bytes && !is_permitted(MAY_COPY)) {
    p.extent.bytes = -sp % PAGE_BYTES;
  } else if (!p.extent.bytes) {
    p.known = false, p.alternate = alternate_stack(sp);
    p.extent.bytes =
        p.alternate.size ? p.alternate.start + p.alternate.size - sp : guessed_bytes(sp);
    p.extent.far_bytes = p.alternate.size ? MAX_STACK_BYTES : 0;
  }
  fit_extent(&p.extent, sp);
  return p;
}

// Returns how many bytes could be read.
static word read_unknown_memory(void *to, word from, word bytes) {
  if (!bytes || !is_permitted(MAY_COPY)) return 0;
  long self = system_call(GETTID, 0, 0, 0, 0);
  return copy_with_kernel(self, (struct span){(word)to, bytes}, &(struct span){from, bytes}, 1) &
         -8;
}

// Copies a part of the thread's own stack. A guard page in it reads as zeros. From the first page
// above sp that may be a guard, the kernel reads the rest, since the set may hold only the start of
// a range.
static word read_own_stack(char *to, word from, word bytes, word sp) {
  if (!bytes) return 0;
  word direct_end = sp + count_unguarded_bytes(sp, from + bytes - sp);
  word done = direct_end > from ? direct_end - from : 0;
  copy_words(to, (void *)from, done / 8);
  while (done < bytes) {
    word part = read_unknown_memory(to + done, from + done, bytes - done);
    if (!part) {
      part = PAGE_BYTES - (from + done) % PAGE_BYTES;
      if (part > bytes - done) part = bytes - done;
      for (word offset = 0; offset < part; offset += 8) *(volatile word *)(to + done + offset) = 0;
    }
    done += part;
  }
  return bytes;
}

// Returns how many bytes could be read.
static word read_stack(void *to, word from, word bytes, const struct plan *p) {
  if (p->known) return read_own_stack(to, from, bytes & -8, p->sp);
  return read_unknown_memory(to, from, bytes);
}

static __attribute__((noinline)) bool can_read_next_page(word sp, word last) {
  if (last - sp < known_bytes(sp) && !may_be_guard(last)) return true;
  word copy;
  begin_critical_section();
  bool readable = read_unknown_memory(&copy, last & -8, sizeof copy);
  end_critical_section();
  return readable;
}

// Reports whether the memory from sp to `last`, which is less than a page above it, is readable.
static inline bool can_read_up_to(word sp, word last) {
  return (sp ^ last) < PAGE_BYTES || can_read_next_page(sp, last);
}

// Returns the stack pointer that the signal interrupted, or 0.
static word interrupted_sp(const struct plan *p, const char *copy, word length) {
  word context = highest_context(p->alternate.start + p->alternate.size);
  for (int i = 0; i < CONTEXT_PLACES; i++, context -= CONTEXT_STEP) {
    word at = context - p->sp;
    if (at > length || length - at < CONTEXT_SP + 8) continue;
    const word *stack = (const word *)(copy + at + CONTEXT_STACK);
    if (stack[0] == p->alternate.start && stack[2] == p->alternate.size)
      return *(const word *)(copy + at + CONTEXT_SP);
  }
  return 0;
}

// Returns what it could copy, which is no more than the plan has. The far part follows the other.
static struct extent copy_stack(char *to, const struct plan *p) {
  struct extent e = p->extent;
  word in_page = -p->sp % PAGE_BYTES < e.bytes ? -p->sp % PAGE_BYTES : e.bytes;
  e.bytes = read_stack(to, p->sp, e.bytes, p) ?: read_own_stack(to, p->sp, in_page & -8, p->sp);
  if (p->alternate.size) {
    // The kernel reads it, since a handler may have changed its context, or run for a bad pointer.
    e.far_start = interrupted_sp(p, to, e.bytes);
    word bytes = e.far_start ? known_bytes(e.far_start) ?: guessed_bytes(e.far_start) : 0;
    if (bytes < e.far_bytes) e.far_bytes = bytes;
  }
  e.far_bytes = read_stack(to + e.bytes, e.far_start, e.far_bytes, p);
  return e;
}
