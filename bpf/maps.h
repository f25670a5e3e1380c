// The programs' settings and state. The loader sets the settings and the sizes left out here.
#pragma once
#include "shared.h"

const volatile __u64 interval, ring_bytes;
const volatile __u32 slot_count, cpu_count, pid_namespace;
const volatile bool follow_all, in_root_namespace;
// See loader/sleepable.go.
const volatile bool are_uprobes_sleepable, is_tail_call_unreachable;
// Of the page sampler. The shifts are of sizes in bytes; huge_shift is 0 without huge pages.
const volatile __u64 page_seed, page_period, page_shift, stratum_shift, huge_shift;

__u64 drops[DROP_REASONS], hotplug_step_count;

// The rate limits of the call sites of all processes: see charge_thinning.
enum { THINNING_SITE_SLOTS = 4096 };
__u64 thinning_sites[THINNING_SITE_SLOTS];

#define TABLE(name, kind, flags, key_type, value_type) \
  struct {                                             \
    __uint(type, BPF_MAP_TYPE_##kind);                 \
    __uint(map_flags, flags);                          \
    __type(key, key_type);                             \
    __type(value, value_type);                         \
  } name SEC(".maps")

TABLE(sites, ARRAY, BPF_F_MMAPABLE, __u32, struct site);
TABLE(processes, ARRAY, BPF_F_MMAPABLE, __u32, struct process);
TABLE(traps, ARRAY, BPF_F_MMAPABLE, __u32, struct traps);
TABLE(followed, HASH, 0, __u32, struct followed);
TABLE(inner_returns, HASH, BPF_F_NO_PREALLOC, struct inner_return, __u8);
TABLE(live, HASH, BPF_F_NO_PREALLOC, struct block_key, __u64);
TABLE(live_filter, ARRAY, BPF_F_MMAPABLE, __u32, struct live_filter);

// A call whose result we wait for: it is sampled, or it is the realloc of a sampled block.
struct call {
  __u64 size, out, pointer, return_address, time;
  struct block old;
  __u64 pool, outer_pool_sp;
  enum pool_change pool_change;
  __u8 thinning_shift;
  bool sampled, in_place, has_out, return_probe;
};

// The stack pointer at a call's entry names it, whichever thread runs that stack when it returns.
struct call_key {
  __u64 owner, sp;
};
TABLE(calls, HASH, BPF_F_NO_PREALLOC, struct call_key, struct call);

// The last call to a function that may end in a jump to another.
struct jumper {
  __u64 sp, return_address, callee_saved, size, pointer;
  __u32 first_site, last_site;
};

// Reallocs nest only through signal handlers and new-handlers.
enum { MAX_REALLOCS = 4 };

struct thread {
  __u64 owner;
  struct jumper jumper;
  __u64 realloc_sp;  // of its last call with an old block
  __u64 pool_sp;     // of its innermost allocating call, if that is to a pool's function
  // The old blocks of the inline hook's pending reallocs.
  __u64 depth;
  struct block reallocs[MAX_REALLOCS];
};
TABLE(threads, TASK_STORAGE, BPF_F_NO_PREALLOC, int, struct thread);

TABLE(paged, HASH, 0, __u32, struct paged);

// A thread's last allocation of a user page, with the thread's counters at that time.
struct page_allocation {
  __u64 page;           // the struct page; 0 once a fault or get_user_pages has consumed it
  __u64 earlier_pages;  // allocated by the earlier faults of the same get_user_pages
  __u64 user_pc;
  __u64 fault_count, major_fault_count, numa_migration_count;
  __u8 order;
  bool is_zeroed;
};

struct fault_state {
  struct page_allocation allocation;
  __u64 fault_count;   // at the last fault or get_user_pages that was examined
  __s64 shared_pages;  // the last result of read_local_shared_pages
  // The first address of the __get_user_pages or the mmap in progress.
  __u64 populate_start;
  bool is_populating;
};
TABLE(fault_states, TASK_STORAGE, BPF_F_NO_PREALLOC, int, struct fault_state);

// Each CPU's offset for per-CPU pointers; 0 until read_remainder has computed it.
struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, __u64);
} cpu_offsets SEC(".maps");

struct placement {
  __u64 address, length;
  bool is_new;
};
TABLE(placements, TASK_STORAGE, BPF_F_NO_PREALLOC, int, struct placement);

enum { RECENT_RANGES = 4096 };
struct recent_range {
  __u64 key, time;
};
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, RECENT_RANGES);
  __type(key, __u32);
  __type(value, struct recent_range);
} recent_ranges SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
} ring SEC(".maps");

// Owners that ran out of budget. A ring of their own, so that they never wait behind samples.
struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 64 << 10);
} alarms SEC(".maps");

// From Linux 6.13 a uprobe program gets a per-CPU private stack, yet can be preempted, which
// corrupts it. A program that makes a tail call keeps the task's stack, so each makes one into
// this array, which stays empty. Where a sleepable program may not refer to the array, the call is
// unreachable, and has the same effect.
struct {
  __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, __u32);
} no_programs SEC(".maps");

INLINE void count_drop(enum drop reason) { __sync_fetch_and_add(&drops[reason], 1); }
