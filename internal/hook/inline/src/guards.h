// The pages that the process may have made unreadable inside a stack, such as the guard page of a
// coroutine whose stack is a local array. The hook never reads these directly.
//
// The set is a bitmap by page number modulo a prime, and no bit is ever cleared. A false positive
// costs a system call. allocprof adds the pages that were protected before an injection.
#pragma once
#include "state.h"

#define GUARD_BITS ((1 << 17) - 1)

SHARED unsigned char allocprof_guards[(GUARD_BITS + 1) / 8];

static inline bool may_be_guard(word address) {
  word index = address / PAGE_BYTES % GUARD_BITS;
  return __atomic_load_n(&allocprof_guards[index / 8], __ATOMIC_SEQ_CST) >> index % 8 & 1;
}

// Adds the pages from start to end. Returns whether any of them was new.
static inline bool add_guards(word start, word end) {
  bool added = false;
  for (word address = start & -PAGE_BYTES; address < end; address += PAGE_BYTES) {
    if (may_be_guard(address)) continue;
    word index = address / PAGE_BYTES % GUARD_BITS;
    __atomic_fetch_or(&allocprof_guards[index / 8], 1 << index % 8, __ATOMIC_SEQ_CST);
    added = true;
  }
  return added;
}

// Returns how many of max_bytes from start come before the first page that may be a guard.
static inline word count_unguarded_bytes(word start, word max_bytes) {
  word bytes = 0;
  while (bytes < max_bytes && !may_be_guard(start + bytes)) {
    bytes += PAGE_BYTES - (start + bytes) % PAGE_BYTES;
  }
  return bytes < max_bytes ? bytes : max_bytes;
}
