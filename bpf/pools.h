// Reports the calls of a process that has pools, sampled or not. Go needs them all to tell how much
// of a sampled block its objects have taken, and which sampled objects end with a block.
#pragma once
#include "pending.h"

// Smaller blocks are not taken for pools, unless a pool's function allocates them.
enum { MIN_POOL_BLOCK = 256 };
// No two stacks with a guard page between them come this near.
enum { SAME_STACK_BYTES = 4096 };
// In 32nds of the ring, below where samples are thinned.
enum { ROOM_FOR_UNSAMPLED = 14 };

// The event is filled in place, as the programs have little stack to spare.
INLINE struct pool_event *reserve_pool_call(struct process *process, __u64 room, __u64 *wake) {
  struct pool_event *e = reserve(sizeof *e, room, wake);
  if (!e) return 0;
  e->event.kind = EVENT_POOL_CALL, e->event.pid = 0;
  e->event.owner = process->owner, e->event.time = bpf_ktime_get_ns();
  return e;
}

// glibc keeps a chunk's size, its header included, in the word before the block.
INLINE __u64 usable_size(__u64 block) {
  enum { FLAGS = 7, IS_MMAPPED = 2 };
  __u64 word = read_user_word(block - 8), size = word & ~FLAGS;
  return size < 16 ? 0 : size - (word & IS_MMAPPED ? 16 : 8);
}

INLINE void send_pool_free(struct process *process, const struct site *site, __u64 address) {
  if (!address) return;
  __u64 wake;
  struct pool_event *e = reserve_pool_call(process, ROOM_FOR_FREES, &wake);
  if (!e) return lose_free(process);
  e->address = address;
  e->size = site->glibc_chunk ? usable_size(address) : 0;
  e->call.old = e->call.pool = e->call.entered = 0;
  e->call.change = site->resets ? POOL_RESET : site->pooled ? POOL_FREE_OBJECT : POOL_FREE_BLOCK;
  bpf_ringbuf_submit(e, wake);
}

INLINE void send_unsampled(struct process *process, const struct sample_event *sample) {
  __u64 wake, room = sample->pool.old ? ROOM_FOR_FREES : ROOM_FOR_UNSAMPLED;
  struct pool_event *e = reserve_pool_call(process, room, &wake);
  if (!e) return sample->pool.old ? lose_free(process) : count_drop(DROP_POOL_CALL);
  e->address = sample->address, e->size = sample->size, e->call = sample->pool;
  bpf_ringbuf_submit(e, wake);
}

// Whether the thread's innermost allocating call is to a pool's function.
INLINE bool is_within_pool_call(struct process *process, const struct thread *thread, __u64 sp) {
  if (thread->pool_sp - sp - 1 >= SAME_STACK_BYTES) return false;
  struct call *call = find_call(process, thread->pool_sp);
  return call && is_under_way(call, thread->pool_sp);
}
