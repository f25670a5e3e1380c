// Thread IDs and names, without a system call. The ID is in libc's control block of the thread. The
// hook stores each name that it sees set; the reader looks any other up in /proc.
#pragma once
#include "ring.h"

struct thread_name {
  word thread_id;
  char name[NAME_BYTES];
};
_Static_assert(sizeof(struct thread_name) == NAME_ENTRY_BYTES, "see layout.h");

extern SHARED struct thread_name allocprof_names[NAME_ENTRIES];

// The offset of the ID from the thread pointer, or 0 if that is not known.
static word id_offset;

static inline word get_thread_id(word pointer) {
  word offset = LOAD(id_offset);
  return offset ? *(unsigned *)(pointer + offset) : 0;
}

// Sets id_offset, and returns the calling thread's ID. It needs MAY_CONNECT.
static word find_thread_id(void) {
  enum { CONTROL_BLOCK_BYTES = 2048 };
  if (LOAD(id_offset)) return get_thread_id(thread_pointer());
  unsigned id = system_call(GETTID, 0, 0, 0, 0);
  // A small ID, as in a PID namespace, may equal another field. glibc tells the kernel the right
  // one.
  word pointer = thread_pointer(), registered = 0;
  system_call(PRCTL, PR_GET_TID_ADDRESS, (word)&registered, 0, 0);
  word first = pointer + CONTROL_BLOCK_STEP, address = first, found = 0;
  for (int left = CONTROL_BLOCK_BYTES / 4; left && (address ^ first) < PAGE_BYTES; left--) {
    if (*(unsigned *)address == id && (!found || address == registered)) found = address;
    address += CONTROL_BLOCK_STEP / 2;
  }
  if (found) STORE(id_offset, found - pointer);
  return get_thread_id(pointer);
}

static void set_thread_name(word thread_id, const volatile char *name) {
  struct thread_name *entry = &allocprof_names[thread_id % NAME_ENTRIES];
  STORE(entry->thread_id, 0);
  for (int i = 0; i < NAME_BYTES; i++) {
    entry->name[i] = i < NAME_BYTES - 1 ? *name : 0;
    name += entry->name[i] != 0;
  }
  STORE(entry->thread_id, thread_id);
}

// Leaves `name` empty if none is stored.
static inline void get_thread_name(word thread_id, char *name) {
  const struct thread_name *entry = &allocprof_names[thread_id % NAME_ENTRIES];
  bool stored = LOAD(entry->thread_id) == thread_id;
  __builtin_memcpy(name, entry->name, NAME_BYTES);
  if (!stored) name[0] = 0;
}
