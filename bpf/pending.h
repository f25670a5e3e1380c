// The calls that wait for their result, and the blocks that they may move.
//
// A call that has not returned may be on a suspended fiber, or an exception or a longjmp may have
// left it. The two look alike until another call starts at the same stack pointer.
#pragma once
#include "sample.h"

INLINE struct block_key moving_key(const struct process *process, __u64 address) {
  return (struct block_key){process->owner | 1ULL << MOVING_BIT, address};
}

// Returns whether the block was still marked as moving.
INLINE bool end_move(struct process *process, __u64 address) {
  struct block_key key = moving_key(process, address);
  if (!address || !remove_live(&key)) return false;
  __sync_fetch_and_add(&process->moving_blocks, -1);
  return true;
}

// Keeps a realloc's old block where its free will find it, should the realloc never return.
INLINE void begin_move(struct process *process, struct block block) {
  struct block_key key = moving_key(process, block.address);
  __sync_fetch_and_add(&process->moving_blocks, 1);
  int error = add_live(&key, &block.stamp);
  if (error) __sync_fetch_and_add(&process->moving_blocks, -1);
  // The realloc of an earlier block at this address may have yet to return.
  if (error && error != -EEXIST) lose_free(process);
}

INLINE __u32 *calls_near(struct process *process, __u64 sp) {
  __u64 bucket = sp * 0x9e3779b97f4a7c15 >> 32;  // Fibonacci hashing: stacks differ in high bits
  barrier_var(bucket);
  return &process->calls[bucket % CALL_BUCKETS];
}

INLINE struct call *find_call(struct process *process, __u64 sp) {
  struct call_key key = {process->owner, sp};
  return *calls_near(process, sp) ? bpf_map_lookup_elem(&calls, &key) : 0;
}

INLINE bool remove_call(struct process *process, __u64 sp) {
  struct call_key key = {process->owner, sp};
  if (bpf_map_delete_elem(&calls, &key)) return false;
  __sync_fetch_and_add(calls_near(process, sp), -1);
  return true;
}

// Nothing says what became of the old block, so it is forgotten, lest it show as a leak.
INLINE void abandon_call(struct process *process, __u64 sp, const struct call *call) {
  if (end_move(process, call->old.address)) lose_free(process);
  remove_call(process, sp);
}

INLINE bool add_call(struct process *process, __u64 sp, const struct call *call) {
  struct call_key key = {process->owner, sp};
  if (bpf_map_update_elem(&calls, &key, call, BPF_ANY)) {
    count_drop(DROP_UNPAIRED_CALL);
    if (call->old.address) lose_free(process);
    return false;
  }
  __sync_fetch_and_add(calls_near(process, sp), 1);
  if (call->old.address) begin_move(process, call->old);
  return true;
}

INLINE bool is_trampoline(__u64 address) {
  struct task_struct *task = bpf_get_current_task_btf();
  return address == BPF_CORE_READ(task, mm, uprobes_state.xol_area, vaddr);
}

// Whether the call that began at sp has not been left by a longjmp or an exception.
INLINE bool is_under_way(const struct call *call, __u64 sp) {
  if (!RETURN_POPS) return true;
  __u64 caller = read_user_word(sp);  // overwritten if the call was left
  return caller == call->return_address || is_trampoline(caller);
}

// Whether the block's own realloc is what frees it, or hands it to another realloc.
INLINE bool is_within_move(struct process *process, __u64 address, __u64 sp) {
  struct thread *thread = bpf_task_storage_get(&threads, bpf_get_current_task_btf(), 0, 0);
  if (!thread || sp >= thread->realloc_sp) return false;
  struct call *call = find_call(process, thread->realloc_sp);
  return call && call->old.address == address && is_under_way(call, thread->realloc_sp);
}

// Takes a block out of the live set; the address is 0 if it was not sampled.
INLINE struct block take_block(struct process *process, __u64 address, __u64 sp) {
  if (!address || !may_be_live(address)) return (struct block){};
  struct block_key key = {process->owner, address};
  __u64 *stamp = bpf_map_lookup_elem(&live, &key);
  if (stamp) {
    struct block block = {address, *stamp};
    remove_live(&key);
    return block;
  }
  if (!process->moving_blocks) return (struct block){};
  key = moving_key(process, address);
  stamp = bpf_map_lookup_elem(&live, &key);
  if (!stamp) return (struct block){};
  struct block block = {address, *stamp};
  if (is_within_move(process, address, sp) || !end_move(process, address)) block.address = 0;
  return block;
}
