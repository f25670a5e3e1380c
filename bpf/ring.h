// Writes events to the ring. As it fills, samples are thinned, which loses nothing. Then stacks go,
// then samples, then frees, so that the events that keep the numbers right are the last to be lost.
#pragma once
#include "arch.h"
#include "live.h"
#include "sampling.h"

// In 32nds of the ring.
enum { END_OF_THINNING = 26, ROOM_FOR_STACKS = 27, ROOM_FOR_SAMPLES = 28, ROOM_FOR_FREES = 31 };

INLINE bool has_room(__u64 size, __u64 room, __u64 *wake) {
  __u64 used = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA), step = ring_bytes / 8;
  if (used + size > ring_bytes / 32 * room) return false;
  // A wake-up costs the target microseconds and the reader a hundred, so that only polls until
  // the ring starts to fill.
  *wake = used / step == (used + size + 8) / step ? BPF_RB_NO_WAKEUP : BPF_RB_FORCE_WAKEUP;
  return true;
}

INLINE void *reserve(__u64 size, __u64 room, __u64 *wake) {
  return has_room(size, room, wake) ? bpf_ringbuf_reserve(&ring, size, 0) : 0;
}

// As thinning_shift, for a reader that falls behind: the chance halves with each step by which the
// ring nears END_OF_THINNING. Past that it is 1 again, since what is lost is
// counted, and thinning further could hide a whole flood.
INLINE __u64 crowding_shift(__u64 size) {
  enum { STEPS = 12, STEP_BYTES = 512 << 10, LARGE_BLOCK = 512 << 10, MAX_SPARED = 8 };
  __u64 step = ring_bytes / 32 < STEP_BYTES ? ring_bytes / 32 : STEP_BYTES;
  __u64 left = ring_bytes / 32 * END_OF_THINNING - bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA);
  if (left >= STEPS * step) return 0;
  __u64 shift = STEPS - left / step, large = size / LARGE_BLOCK;
  __u64 spared = large >> MAX_SPARED ? MAX_SPARED : floor_log2(large | 1);
  return shift > spared ? shift - spared : 0;
}

// Decides on a sample, given the shift that its rate limit calls for.
INLINE bool survives_shift(__u64 rate_shift, __u64 size, __u64 mean_size, __u8 *shift) {
  __u64 by_rate = spare_large_block(rate_shift, size, mean_size), by_room = crowding_shift(size);
  *shift = by_rate > by_room ? by_rate : by_room;
  return !(bpf_get_prandom_u32() & ((1ULL << *shift) - 1));
}

// Decides on a sample, and charges the process's rate for one that is kept.
INLINE bool survives_thinning(__u64 *paid_until, __u64 period, __u64 size, __u64 mean_size,
                              __u8 *shift) {
  __u64 paid = *paid_until, now = bpf_ktime_get_ns();
  if (!survives_shift(thinning_shift(paid, now, period), size, mean_size, shift)) return false;
  *paid_until = thinning_charge(paid, now, period);
  return true;
}

// The same for a call of the allocator, whose site has a rate limit too. These are global
// functions, so that the verifier follows their branches only once.
__noinline __u64 get_call_shift(__u32 slot_index, __u64 site, __u64 period) {
  struct process *process = bpf_map_lookup_elem(&processes, &slot_index);
  if (!process) return 0;
  struct thinning state = process->thinning;
  __u64 slot = thinning_sites[site % THINNING_SITE_SLOTS];
  return choose_thinning_shift(state, slot, site, bpf_ktime_get_ns(), period);
}

__noinline int charge_call(__u32 slot_index, __u64 site, __u64 period) {
  struct process *process = bpf_map_lookup_elem(&processes, &slot_index);
  __u64 *slot = &thinning_sites[site % THINNING_SITE_SLOTS];
  if (process) charge_thinning(&process->thinning, slot, site, bpf_ktime_get_ns(), period);
  return 0;
}

INLINE bool call_survives_thinning(struct process *process, __u64 *regs, __u64 period, __u64 size,
                                   __u8 *shift) {
  __u64 site = hash_call_site(RETURN_ADDRESS(regs) + process->pid, regs[REG_SP], size);
  __u32 slot_index = process->owner >> 32;
  if (!survives_shift(get_call_shift(slot_index, site, period), size, interval, shift))
    return false;
  charge_call(slot_index, site, period);
  return true;
}

INLINE void spend(struct process *process, __u64 nanoseconds) {
  if (!process->alarm_set) return;
  __sync_fetch_and_add(&process->alarm_in, -nanoseconds);
  __u64 owner = process->owner;
  if (process->alarm_in <= 0 && !bpf_ringbuf_output(&alarms, &owner, sizeof owner, 0))
    process->alarm_set = false;
}

// The block has left the live set, where Go will look for it once it sees this count rise.
INLINE void lose_free(struct process *process) {
  count_drop(DROP_FREE);
  __sync_fetch_and_add(&process->lost_frees, 1);
}

INLINE void send_free(struct process *process, struct block block) {
  __u64 wake;
  struct free_event *e = reserve(sizeof *e, ROOM_FOR_FREES, &wake);
  if (!e) return lose_free(process);
  e->event = (struct event){EVENT_FREE, 0, process->owner, bpf_ktime_get_ns()};
  e->block = block;
  bpf_ringbuf_submit(e, wake);
}
