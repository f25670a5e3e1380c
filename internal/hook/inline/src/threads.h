// Each thread's countdown. An injected library has no thread-local storage, so the countdowns are
// in a table, by thread pointer. The gaps between samples are memoryless: a thread that inherits
// a dead thread's slot, or loses its own and draws afresh, adds no bias.
#pragma once
#include "../../../../bpf/sampling.h"
#include "state.h"

struct thread {
  word key;  // thread pointer ^ epoch, so that new settings make every fast path miss
  // The countdown is credit + reserve. Credit is at most the interval, so one comparison finds
  // both a countdown that has run out and a block that bypasses it.
  word credit, reserve;
  word interval;  // 0 when idle
  word random;
  word mark;  // of the last call that has not returned: see calls.h
  word padding[2];
};
_Static_assert(offsetof(struct thread, key) == THREAD_KEY, "see layout.h");
_Static_assert(offsetof(struct thread, credit) == THREAD_CREDIT, "see layout.h");
_Static_assert(offsetof(struct thread, interval) == THREAD_INTERVAL, "see layout.h");
_Static_assert(offsetof(struct thread, mark) == THREAD_MARK, "see layout.h");
_Static_assert(sizeof(struct thread) == 1 << THREAD_SIZE_BITS, "see layout.h");

extern SHARED struct thread allocprof_threads[];
// For this many more samples, no thread gets credit, so every call comes to `dispatch`.
extern SHARED word allocprof_wary;

#define THREAD_PROBES 8
#define IDLE_CREDIT (1 << 20)

// SplitMix64.
static inline unsigned next_random(struct thread *t) {
  word z = t->random += HASH;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z >> 32;
}

// Returns a new value at each call. It does not read the cycle counter, which a process may
// disable.
static inline word draw_seed(void) { return COUNT(allocprof_seed, HASH); }

static inline void set_countdown(struct thread *t, word bytes, word interval) {
  word credit = bytes < interval ? bytes : interval;
  if (LOAD(allocprof_wary) && t->interval) credit = 0;
  t->credit = credit, t->reserve = bytes - credit;
}

static void redraw(struct thread *t, word interval) {
  if (interval == 1) {
    set_countdown(t, 0, 0);  // even a block of no bytes must leave the fast path
  } else if (interval) {
    set_countdown(t, draw_countdown(next_random(t), interval), interval);
  } else {
    set_countdown(t, IDLE_CREDIT, IDLE_CREDIT);
  }
}

static struct thread *restart(struct thread *t, word key) {
  t->random += draw_seed() * 0xd1342543de82ef95 ^ key;
  word interval = LOAD(allocprof_interval);
  t->interval = interval = interval <= MAX_INTERVAL ? interval : 0;
  redraw(t, interval);
  STORE(t->key, key);
  return t;
}

static inline struct thread *thread_slot(word pointer, word probe) {
  word home = (unsigned)pointer * THREAD_HASH >> (32 - THREAD_SLOT_BITS);
  return &allocprof_threads[(home + probe) & ((1 << THREAD_SLOT_BITS) - 1)];
}

static __attribute__((noinline)) struct thread *claim_thread(word pointer, word key,
                                                             struct thread *spare) {
  for (word probe = 0; probe < THREAD_PROBES; probe++) {
    struct thread *t = thread_slot(pointer, probe);
    word seen = LOAD(t->key);
    if (seen == key) return t;
    if ((seen ^ key) << (64 - EPOCH_SHIFT) == 0) return restart(t, key);
  }
  // Nothing tells when a thread exits. Take a slot unused in this epoch, or else anyone's.
  word anyone = draw_seed() * HASH >> 32;
  for (word probe = 0; probe < 2 * THREAD_PROBES; probe++) {
    bool steals = probe >= THREAD_PROBES;
    struct thread *t = thread_slot(pointer, (steals ? probe + anyone : probe) % THREAD_PROBES);
    word seen = LOAD(t->key);
    bool unused = !seen || (seen ^ key) >> EPOCH_SHIFT;
    if ((unused || steals) && !t->mark && REPLACE(t->key, seen, key)) return restart(t, key);
  }
  spare->mark = spare->random = 0;
  return restart(spare, key);
}

// `spare` serves for this one call if no slot can be had.
static inline struct thread *own_thread(struct thread *spare) {
  word pointer = thread_pointer(), key = pointer ^ LOAD(allocprof_epoch);
  struct thread *t = thread_slot(pointer, 0);
  return __builtin_expect(t->key == key, 1) ? t : claim_thread(pointer, key, spare);
}
