// Everything that crosses between the BPF programs and Go. bpf2go generates the Go types from it.
#pragma once
#include "kernel.h"
#include "sampling.h"

// What a probe does. A probe's cookie is its process's slot << 32 | its site's index.
enum action {
  ACTION_ALLOC,
  ACTION_REALLOC,
  ACTION_FREE,
  ACTION_RETURN,  // a return probe
  ACTION_EXIT,    // a `ret` in a function that may not have a return probe
  ACTION_USDT_ALLOC,
  ACTION_USDT_FREE,
  ACTION_USDT_REALLOC_BEGIN,
  ACTION_USDT_REALLOC_END,
};

// Kinds of trap, which differ in cost.
enum trap { TRAP_EMULATED, TRAP_STEPPED, TRAP_EXIT, TRAP_RETURN, TRAP_KINDS };

enum operand_kind { OPERAND_CONSTANT, OPERAND_REGISTER, OPERAND_MEMORY };

// Where a USDT keeps an argument.
struct operand {
  __s64 value;
  enum operand_kind kind;
  __u16 register_word;
  __u16 unused_bits;
};

struct site {
  enum action action;
  enum trap trap;
  __u64 file;    // the scope of this file's keys in `inner_returns`
  __u64 offset;  // of the probe, as those keys count
  // Positions of arguments; NO_ARGUMENT where the function has none.
  __u8 size_arg, count_arg, pointer_arg, out_arg, pool_arg;
  bool in_place, may_jump, return_probe, thin, pooled, resets, glibc_chunk;
  struct operand operands[3];
};
enum limits { NO_ARGUMENT = 7, MAX_REGISTER_WORDS = 33, MOVING_BIT = 63 };

// The return address of a call from one allocator function to another. The scope is either a
// site's `file`, or a process's `owner`, under which addresses are absolute.
struct inner_return {
  __u64 scope, address;
};

enum { CALL_BUCKETS = 16, ENTRY_BUCKETS = 16, JUMPER_BUCKETS = 256 };

struct process {
  // The slot in the high half. The low half rises whenever the live set stops being valid: at exec,
  // after a gap in the probes, and when the slot is reused.
  __u64 owner;
  __u64 period;
  struct thinning thinning;
  __u32 pid;
  bool sampling;  // set once every probe is live: a sample before that could miss its free
  bool allocations_only;
  bool pools;    // see pools.h
  bool stopped;  // its probes are coming off, and must leave the threads' state to their successors
  __u64 lost_bytes, lost_objects_q16, lost_frees;
  // Nanoseconds of traps until the owner is sent to `alarms`, once.
  __s64 alarm_in;
  __u32 alarm_set;
  __u32 trap_cost[TRAP_KINDS], sample_cost;
  // At least as many as it has in `calls`, by a hash of the stack pointer, and as it has moving
  // blocks in `live`. A zero spares an unsampled call the look-up.
  __u32 calls[CALL_BUCKETS], moving_blocks;
  // What lies between the end of a thread's stack and its thread pointer. Go learns it.
  __u32 tls_bytes;
  // Addresses that are known to be entries, by site; and whether a call that may end in a jump was
  // ever made, by stack pointer. Each spares an unsampled call a helper, and is seldom written.
  __u64 entries[ENTRY_BUCKETS];
  bool had_jumper[JUMPER_BUCKETS];
};

// One for each CPU and slot, so that an unsampled call shares no cache line.
struct traps {
  __u64 count[TRAP_KINDS];
  __s64 countdown;  // bytes until the next sample; 0 until it is drawn
};

// At least as many as `live` has blocks, by a hash of their address.
enum filter { FILTER_BITS = 15 };
struct live_filter {
  __u32 count[1 << FILTER_BITS];
};

struct followed {
  __s32 slot;    // -1 while the process has none
  __u32 anchor;  // the thread that its probes are tied to
};

struct block_key {
  __u64 owner, address;  // the owner has MOVING_BIT set while a realloc of the block is pending
};

enum drop {
  DROP_STACK,
  DROP_SAMPLE,
  DROP_FREE,
  DROP_MISSED_FREE,
  DROP_LIVE_SET_FULL,
  DROP_THREAD_STATE,
  DROP_UNPAIRED_CALL,
  DROP_PROCESS_EVENT,
  DROP_PAGE,
  DROP_CAPTURE,
  DROP_POOL_CALL,
  DROP_REASONS,
};

enum event_kind {
  EVENT_SAMPLE,
  EVENT_FREE,
  EVENT_FORK,
  EVENT_EXEC,
  EVENT_EXIT,
  EVENT_ANCHOR_EXIT,
  EVENT_PAGES,
  EVENT_CAPTURE,
  EVENT_POOL_CALL,
};

struct event {
  enum event_kind kind;
  __u32 pid;  // only in the events of processes and pages
  __u64 owner, time;
};

// The stamp is the time of the sample; it tells a block from others that had its address.
struct block {
  __u64 address, stamp;
};

struct free_event {
  struct event event;
  struct block block;
};

// A return probe has put the trampoline's address in the place of each of these, innermost first.
struct hidden_returns {
  __u64 trampoline;
  struct {
    __u64 entry_sp, address;
  } returns[3];
};

enum pool_change {
  POOL_NONE,
  POOL_ALLOC_BLOCK,
  POOL_GROW,
  POOL_ALLOC_OBJECT,
  POOL_FREE_BLOCK,
  POOL_FREE_OBJECT,
  POOL_RESET,
};

// As loader.PoolCall.
struct pool_call {
  __u64 old, pool, entered;
  enum pool_change change;
};

struct pool_event {
  struct event event;
  __u64 address, size;
  struct pool_call call;
};

// The kernel's counts of a process's pages.
struct usage {
  __u64 anon, shared, file, swap, data, peak_rss;
};

// A process whose pages are sampled.
struct paged {
  __u64 paid_until, brk, samples;
  __s64 shared_pages;  // read_local_shared_pages at its last fault on shared memory
  struct usage usage;  // as of its last event
  bool borrowed;       // it has its parent's memory, until it calls exec
};

enum page_change { PAGES_FRESH, PAGES_PRESENT, PAGES_COPIED, PAGES_GONE, PAGES_MOVED };
enum memory { MEMORY_ANON, MEMORY_UNRESERVED, MEMORY_HEAP, MEMORY_STACK, MEMORY_SHARED };

// Followed by a stack_copy if it is a sample that was kept, and the ring was not too full.
struct page_event {
  struct event event;
  __u64 start, end, to, to_end;
  __u8 thread[16];
  enum page_change change;
  enum memory memory;
  __u8 thinning_shift;
  bool thinned_out;
};

struct process_event {
  struct event event;
  struct usage usage;  // at a fork or exit, if its pages are sampled
  __u32 parent, wait_status;
  bool shares_memory, oom_killed, paged;
  bool had_slot;  // an exec that left blocks in the live set
};

// Followed by a stack_copy, unless the ring was too full.
struct sample_event {
  struct event event;
  __u64 address, size;
  __u64 weight;  // from a USDT; 0 where BPF did the sampling
  struct block moved_from;
  __u64 replaced_stamp;  // of a block at this address whose free was never seen
  struct pool_call pool;
  __u8 thread[16];
  __u8 thinning_shift;
  bool untracked, at_return, at_exit;
};

// A copy has `length` bytes from `start`, which is at or below the stack pointer. Its far part, if
// it has one, begins far_at bytes into it.
struct stack_layout {
  __u64 start, length, far_start, far_length, far_at;
};

// Followed by the copy.
struct stack_copy {
  __u64 registers[MAX_REGISTER_WORDS];
  struct stack_layout layout;
  __u64 thread_pointer;  // 0 on the main thread
  struct hidden_returns hidden;
};
