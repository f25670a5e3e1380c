// USDTs, from programs that do their own sampling: the inline hook, or any that emits
// OpenTelemetry's heap probes.
#pragma once
#include "calls.h"

INLINE __u64 read_operand(const struct hit *hit, int index) {
  const struct operand *operand = &hit->site->operands[index];
  __u64 value = operand->value;
  if (operand->kind == OPERAND_CONSTANT) return value;
  bpf_probe_read_kernel(&value, sizeof value,
                        (void *)((__u64)hit->regs + 8 * operand->register_word));
  if (operand->kind == OPERAND_MEMORY) value = read_user_word(value + operand->value);
  return value << operand->unused_bits >> operand->unused_bits;
}

INLINE void read_allocation(const struct hit *hit, struct sample_event *sample) {
  sample->address = read_operand(hit, 0);
  sample->size = read_operand(hit, 1);
  sample->weight = read_operand(hit, 2);
}

INLINE bool usdt_alloc(const struct hit *hit, struct sample_event *sample) {
  read_allocation(hit, sample);
  if (sample->weight < sample->size) sample->weight = sample->size;
  struct process *process = hit->process;
  return sample->address && process->sampling &&
         call_survives_thinning(process, hit->regs, hit->site->thin ? process->period : 0,
                                sample->size, &sample->thinning_shift);
}

INLINE struct block *last_realloc(struct thread *thread) {
  __u64 index = thread->depth - 1;
  barrier_var(index);
  return index < MAX_REALLOCS ? &thread->reallocs[index] : 0;
}

// The two USDTs of a realloc may stand in different functions, so order alone pairs them.
INLINE void usdt_realloc_begin(const struct hit *hit) {
  struct thread *thread = current_thread(hit->process);
  if (!thread) return;
  if (thread->depth >= MAX_REALLOCS) {
    count_drop(DROP_THREAD_STATE);
    for (int i = 0; i < MAX_REALLOCS; i++)
      if (thread->reallocs[i].address) lose_free(hit->process);
    thread->depth = 0;
  }
  thread->depth++;
  struct block *old = last_realloc(thread);
  if (old) *old = take_block(hit->process, read_operand(hit, 0), hit->regs[REG_SP]);
}

INLINE bool usdt_realloc_end(const struct hit *hit, struct sample_event *sample) {
  struct thread *thread = current_thread(hit->process);
  struct block *last = thread ? last_realloc(thread) : 0;
  struct block old = {};
  if (last) old = *last, thread->depth--;
  read_allocation(hit, sample);
  sample->moved_from = old;
  return settle(hit->process, sample->weight && hit->process->sampling, sample);
}
