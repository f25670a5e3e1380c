// The set of sampled blocks that are live, without locks.
//
// `free` first reads a filter, which counts the sampled blocks that share an index; only if that
// is not 0 does it search the exact table. The table's levels grow eightfold, and a block goes to
// the first that has room, so a small heap touches few pages. The large levels are mapped on need.
#pragma once
#include "permissions.h"

extern SHARED unsigned char allocprof_filter[];
extern SHARED word allocprof_blocks[];
extern SHARED word allocprof_levels;   // a bit for each level that has been used
extern SHARED word allocprof_stunted;  // no more can be mapped

SHARED word allocprof_mapped_levels[BLOCK_LEVELS - BUILT_IN_LEVELS];

#define FILTER_STUCK 255  // a count that has got here is no longer known, and stays

// A slot holds 0, or a block's address ^ its state, which no search for pointers takes for one.
#define LIVE (1UL << 53)
#define MOVING (2UL << 53)  // given to realloc, which may have freed it, or may never return
#define MOVED (3UL << 53)   // realloc has freed it, and is just reporting that
#define STATES MOVED

static inline unsigned char *filter_count(word block) {
  return &allocprof_filter[block >> FILTER_GRANULE_BITS & ((1 << FILTER_BITS) - 1)];
}

static void adjust_filter(word block, int change) {
  unsigned char *count = filter_count(block), seen = LOAD(*count);
  while (seen != FILTER_STUCK && seen + change >= 0 && !REPLACE(*count, seen, seen + change)) {
  }
}

static inline word bucket_width(int level) { return 4 << level; }

static inline int level_bits(int level) { return 12 + 3 * level; }

static inline word *level_slots(int level) {
  if (level >= BUILT_IN_LEVELS)
    return (word *)LOAD(allocprof_mapped_levels[level - BUILT_IN_LEVELS]);
  return &allocprof_blocks[BUILT_IN_SLOTS & ((1UL << level_bits(level)) - 1)];
}

static inline word *bucket(word block, int level) {
  word hash = block * HASH;
  hash = (hash ^ hash >> 32) * HASH;
  return level_slots(level) + (hash >> (64 - level_bits(level)) & -bucket_width(level));
}

static bool map_level(int level) {
  if (LOAD(allocprof_stunted) || !verify_permission(MAY_MAP)) return false;
  // Under a limit, the process may need the memory itself.
  bool limited = soft_limit(RLIMIT_AS) != -1UL || soft_limit(RLIMIT_DATA) != -1UL ||
                 LOAD(allocprof_locked) || locks_new_mappings();
  word size = sizeof(word) << level_bits(level), none = 0;
  long slots = limited ? -1 : map_memory(size);
  if (slots < 0) return STORE(allocprof_stunted, true), false;
  if (!wipe_on_fork(slots, size) ||
      !REPLACE(allocprof_mapped_levels[level - BUILT_IN_LEVELS], none, slots)) {
    system_call(MUNMAP, slots, size, 0, 0);
  }
  return level_slots(level);
}

// Unrolled, since in a heap of 50 GiB one free in six passes the filter.
static __attribute__((noinline)) word *find_block(word block) {
  if (!block || !LOAD(*filter_count(block))) return NULL;
#pragma unroll
  for (int level = 0; level < BLOCK_LEVELS; level++) {
    if (!(LOAD(allocprof_levels) >> level)) break;
    word *slots = bucket(block, level);
#pragma unroll
    for (word i = 0; i < bucket_width(level); i++) {
      if (!((__atomic_load_n(&slots[i], __ATOMIC_RELAXED) ^ block) & ~STATES)) return &slots[i];
    }
  }
  return NULL;
}

static inline bool change_state(word *slot, word block, word from, word to) {
  word expected = block ^ from;
  return slot && REPLACE(*slot, expected, block ^ to);
}

// Returns whether the block was in that state.
static bool remove_block(word *slot, word block, word state) {
  word expected = block ^ state;
  if (!slot || !REPLACE(*slot, expected, 0)) return false;
  adjust_filter(block, -1);
  return true;
}

// Returns false if there is no room.
static bool add_block(word block) {
  for (int level = 0; level < BLOCK_LEVELS && (level_slots(level) || map_level(level)); level++) {
    if (!(LOAD(allocprof_levels) >> level & 1)) {
      __atomic_fetch_or(&allocprof_levels, 1 << level, __ATOMIC_ACQ_REL);
    }
    word *slots = bucket(block, level);
    for (word i = 0; i < bucket_width(level); i++) {
      word empty = 0;
      if (LOAD(slots[i]) || !REPLACE(slots[i], empty, block ^ LIVE)) continue;
      adjust_filter(block, 1);
      return true;
    }
  }
  return false;
}
