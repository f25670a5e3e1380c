// Runs the process's recipe at a sample. A recipe follows pointers that may be stale, to memory
// that another thread may unmap at any time, so the kernel does every read outside the thread's own
// stack.
//
// A system call costs as much as copying 40 chunks. So each one also prefetches the chunks that an
// earlier run used after the missing one.
#pragma once
#include "stack.h"
// After the types that it needs.
#include "../../../../bpf/recipe.h"

// A forked child keeps these: it has its parent's code, and allocprof what the parent has sent.
SHARED struct recipe allocprof_recipe;
static word seen_hashes[RECIPE_SEEN_HASHES];

#define CHUNK_BYTES 256
#define CACHED_CHUNKS 256
#define CACHE_SLOT_BITS 9
#define MAX_FETCHED_CHUNKS 128
#define MAX_TRACED_CHUNKS 512
#define HISTORY_CHUNKS 8192
#define HISTORY_SLOT_BITS 13

// The traces of recent runs in a circular log, each ended by a 0, and by the hash of a chunk its
// latest index there. These are only hints, so threads may race on them.
static volatile word history[HISTORY_CHUNKS];
static volatile unsigned short history_indexes[1 << HISTORY_SLOT_BITS];
static word history_end;

// It lies in the sample's cell, since the thread's stack may be small. A reader that closes the
// ring zeroes it at any time.
struct run {
  struct span stack;  // the part of the thread's own stack that is known
  word thread_id, chunk_count, trace_length, fetch_count;
  // A hash table with linear probing. A slot holds 0, or 1 + an index of `sources` and `chunks`.
  volatile unsigned short slots[1 << CACHE_SLOT_BITS];
  struct machine machine;
  word trace[MAX_TRACED_CHUNKS];  // the chunks in the order of their first use
  struct span sources[CACHED_CHUNKS];
  bool used[CACHED_CHUNKS];
  char chunks[CACHED_CHUNKS][CHUNK_BYTES];
};

static inline bool has_recipe(void) { return LOAD(allocprof_recipe.instructions[0].op) != OP_END; }

static inline word hash_chunk(word chunk, int bits) {
  return chunk / CHUNK_BYTES * HASH >> (64 - bits);
}

// Returns the chunk's slot, or the one that it would get.
static inline volatile unsigned short *find_slot(struct run *run, word chunk) {
  for (word slot = hash_chunk(chunk, CACHE_SLOT_BITS);;
       slot = (slot + 1) % (1 << CACHE_SLOT_BITS)) {
    word index = run->slots[slot] - 1UL;
    if (index >= run->chunk_count || run->sources[index].start == chunk) return &run->slots[slot];
  }
}

static inline void add_source(struct run *run, word chunk) {
  volatile unsigned short *slot = find_slot(run, chunk);
  word index = LOAD(run->chunk_count);
  if (*slot || index >= CACHED_CHUNKS) return;
  run->sources[index] = (struct span){chunk, CHUNK_BYTES};
  run->used[index] = false;
  *slot = run->chunk_count = index + 1;
}

// Removes the chunks from that index on, last first, which keeps the others' probe sequences
// intact.
static void truncate_cache(struct run *run, word chunk_count) {
  for (word index = LOAD(run->chunk_count); index > chunk_count; index--) {
    *find_slot(run, run->sources[index - 1].start) = 0;
  }
  run->chunk_count = chunk_count;
}

// Copies a chunk and its likely successors into the cache. Returns its index, or -1 if it is
// unreadable.
static __attribute__((noinline)) long fetch_chunk(struct run *run, word chunk) {
  if (run->chunk_count == CACHED_CHUNKS) truncate_cache(run, 0);
  word first = run->chunk_count, index = history_indexes[hash_chunk(chunk, HISTORY_SLOT_BITS)];
  add_source(run, chunk);
  word end = history[index % HISTORY_CHUNKS] == chunk ? index + MAX_FETCHED_CHUNKS : index;
  for (index++; index < end && run->chunk_count < CACHED_CHUNKS; index++) {
    word successor = history[index % HISTORY_CHUNKS];
    if (!successor) break;
    add_source(run, successor);
  }
  word count = run->chunk_count - first;
  run->thread_id = run->thread_id ?: system_call(GETTID, 0, 0, 0, 0);
  struct span to = {(word)run->chunks[first], count * CHUNK_BYTES};
  word copied = copy_with_kernel(run->thread_id, to, &run->sources[first], count) / CHUNK_BYTES;
  truncate_cache(run, first + copied);
  run->fetch_count++;
  return copied ? first : -1;
}

// Returns where the bytes from address to the end of its chunk can be read, or null.
static inline const char *make_readable(struct run *run, word address) {
  if (address - run->stack.start < run->stack.size) return (char *)address;
  if (address < PAGE_BYTES) return NULL;
  word chunk = address & -CHUNK_BYTES;
  long index = *find_slot(run, chunk) - 1L;
  if (index < 0) index = fetch_chunk(run, chunk);
  if (index < 0) return NULL;
  if (!run->used[index] && run->trace_length < MAX_TRACED_CHUNKS) {
    run->used[index] = true;
    run->trace[run->trace_length++] = chunk;
  }
  return run->chunks[index] + address % CHUNK_BYTES;
}

// Logs the run's trace, unless one system call had fetched it all and little else.
static void log_trace(const struct run *run) {
  word length = run->trace_length;
  if (run->fetch_count <= 1 && run->chunk_count <= 2 * length) return;
  word start = COUNT(history_end, length + 1);
  for (word i = 0; i < length; i++) {
    word index = (start + i) % HISTORY_CHUNKS;
    history[index] = run->trace[i];
    history_indexes[hash_chunk(run->trace[i], HISTORY_SLOT_BITS)] = index;
  }
  history[(start + length) % HISTORY_CHUNKS] = 0;
}

INLINE bool read_memory(struct machine *m, void *to, word bytes, word address) {
  struct run *run = (void *)m - offsetof(struct run, machine);
  while (bytes) {
    word part = CHUNK_BYTES - address % CHUNK_BYTES, at = 0;
    if (part > bytes) part = bytes;
    const volatile char *from = make_readable(run, address);
    if (!from) return false;
    typedef word unaligned __attribute__((aligned(1), may_alias));
    for (; at + 8 <= part; at += 8) *(unaligned *)(to + at) = *(volatile unaligned *)(from + at);
    for (; at < part; at++) ((char *)to)[at] = from[at];
    to += part, address += part, bytes -= part;
  }
  return true;
}

// Leaves the output in run->machine. It needs MAY_COPY.
static __attribute__((noinline)) void capture(struct run *run, const struct plan *plan) {
  for (volatile word *clear = (word *)run; clear < run->machine.scratch; clear++) *clear = 0;
  word stack_bytes = plan->known ? count_unguarded_bytes(plan->sp, plan->extent.bytes) : 0;
  run->stack = (struct span){plan->sp, stack_bytes};
  run->machine.state.thread_pointer = thread_pointer();
  run->machine.state.stack_pointer = plan->sp;
  for (int left = RECIPE_STEPS;
       left && recipe_step(&run->machine, &allocprof_recipe, seen_hashes);) {
    left--;
  }
  log_trace(run);
}
