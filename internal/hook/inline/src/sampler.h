// Decides whether an allocation is a sample, and what it weighs.
#pragma once
#include "attach.h"
#include "probes.h"
#include "threads.h"

extern SHARED struct thinning allocprof_thinning;
extern SHARED sampling_u64 allocprof_thinning_sites[];

// The kernel lowers a probe's semaphore when its owner dies.
static bool has_profiler(void) {
  if (LOAD(allocprof_confirmed)) return alloc_semaphore;
  return LOAD(allocprof_token) && !LOAD(allocprof_unreachable);
}

static inline sampling_u64 *get_site_slot(word site) {
  return &allocprof_thinning_sites[site % THINNING_SITE_SLOTS];
}

// Returns the factor for the weight of a sample from `site`, or 0 to leave it out.
static word thin(struct thread *t, word size, word interval, word site) {
  word period = LOAD(allocprof_period);
  if (!period) return 1;
  struct thinning state = {LOAD(allocprof_thinning.paid_until),
                           LOAD(allocprof_thinning.reserve_paid_until)};
  word slot = LOAD(*get_site_slot(site));
  word shift = choose_thinning_shift(state, slot, site, now(CLOCK_MONOTONIC_COARSE), period);
  word factor = shift ? 1UL << spare_large_block(shift, size, interval) : 1;
  return next_random(t) & (factor - 1) ? 0 : factor;
}

// Only for a sample that a crowded ring has not thinned out too: else both would thin for it.
static void charge_rate(word site) {
  word period = LOAD(allocprof_period);
  if (!period) return;
  charge_thinning(&allocprof_thinning, get_site_slot(site), site, now(CLOCK_MONOTONIC_COARSE),
                  period);
}

// `return_slot` is where the entry code keeps the call's return address.
static inline word identify_site(const word *return_slot, word size) {
  return hash_call_site(*return_slot, (word)return_slot, size);
}

static __attribute__((noinline)) word weigh_slowly(struct thread *t, word size, bool nested,
                                                   const word *return_slot) {
  word interval = t->interval;
  bool bypasses = interval && (size >= interval || interval == 1);
  if (!bypasses) {
    word left = t->credit + t->reserve;
    if (interval && size < left) return set_countdown(t, left - size, interval), 0;
    redraw(t, interval);
  }
  // A call inside another has to run the countdown, as the fast path would, but is never a sample.
  if (!interval || nested) return 0;
  if (!LOAD(allocprof_wait_ended)) wait_for_attach();
  if (!has_profiler()) {
    STORE(allocprof_missed, true);
    return t->interval = 0, redraw(t, 0), 0;
  }
  word factor = thin(t, size, interval, identify_site(return_slot, size));
  if (bypasses) return (size ? size : 1) * factor;
  return ((fixed_weight(size, interval) + (next_random(t) & 0xffff)) >> 16) * factor;
}

// Returns the bytes that the allocation stands for, or 0 if it is not a sample.
static inline word weigh(struct thread *t, word size, bool nested, const word *return_slot) {
  word credit = t->credit;
  if (__builtin_expect(size >= credit, 0)) return weigh_slowly(t, size, nested, return_slot);
  t->credit = credit - size;
  return 0;
}
