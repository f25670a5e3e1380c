// Writes a sample to the ring, with a copy of its stack.
#pragma once
#include "capture.h"

enum { PAGE_BYTES = 4096, MIN_STACK_BYTES = 1 << 10 };

// The main thread's stack ends at start_stack; another's below its thread pointer, with the
// thread-local variables in between.
INLINE __u64 stack_bytes(struct task_struct *task, __u64 sp, __u64 tls_bytes) {
  const __u64 plausible = 1 << 30, unknown = 60 << 10;
  __u64 main = BPF_CORE_READ(task, mm, start_stack) - sp, other = THREAD_POINTER(task) - sp;
  __u64 bytes = main < other ? main : other;
  if (bytes > tls_bytes) bytes -= tls_bytes;
  return bytes < plausible ? bytes : unknown;
}

// Returns the stack pointer that a signal interrupted to run on the stack at base, or 0.
INLINE __u64 interrupted_sp(__u64 base, __u64 size) {
  __u64 context = highest_context(base + size);
#pragma nounroll
  for (int i = 0; i < CONTEXT_PLACES; i++, context -= CONTEXT_STEP) {
    __u64 stack[3];  // a stack_t
    bpf_probe_read_user(stack, sizeof stack, (void *)(context + CONTEXT_STACK));
    if (!((stack[0] ^ base) | (stack[2] ^ size))) return read_user_word(context + CONTEXT_SP);
  }
  return 0;
}

// Fills in what a recipe has not named.
INLINE void find_extent(struct task_struct *task, __u64 sp, __u64 tls_bytes, struct extent *e) {
  __u64 base = BPF_CORE_READ(task, sas_ss_sp), size = BPF_CORE_READ(task, sas_ss_size);
  __u64 interrupted = sp - base < size ? interrupted_sp(base, size) : 0;
  if (interrupted) {
    *e = (struct extent){base + size - sp, interrupted, stack_bytes(task, interrupted, tls_bytes)};
  } else if (!e->bytes) {
    e->bytes = stack_bytes(task, sp, tls_bytes);
  }
  fit_extent(e, sp);
}

// Forgets what the verifier knows of an object, so that it follows what comes next only once.
#define HIDE_FROM_VERIFIER(object) bpf_probe_read_kernel(object, sizeof *(object), object)

// Takes the NUMA hinting fault of each page in a range, after which bpf_probe_read_user can read
// it. This may sleep, so it must come before a reservation, which would block the ring's reader.
INLINE void fault_in_range(__u64 start, __u64 bytes) {
  __u64 end = start + bytes, page = start & -PAGE_BYTES;
#pragma nounroll
  for (int i = 0; i < MAX_STACK_BYTES / PAGE_BYTES; i++, page += PAGE_BYTES) {
    char byte;
    barrier_var(page);
    if (page >= end) break;
    bpf_copy_from_user(&byte, 1, (void *)page);
  }
}

INLINE __u64 chunk_bytes(__u64 capacity) {
  return capacity / 4 < PAGE_BYTES ? capacity / 4 : PAGE_BYTES;
}

// Aligned chunks never cross a page, so one that was never touched zeroes only itself. Returns
// false if the extent needs more than capacity.
INLINE bool lay_out(struct stack_layout *to, const struct extent *e, __u64 sp, __u64 capacity) {
  __u64 chunk = chunk_bytes(capacity);
  to->start = sp & -chunk;
  to->length = sp + e->bytes - to->start;
  to->far_at = (to->length + chunk - 1) & -chunk;
  to->far_start = e->far_start & -chunk;
  to->far_length = e->far_start + e->far_bytes - to->far_start;
  return to->far_at + to->far_length <= capacity;
}

INLINE void *reserve_with_stack(__u64 header, __u64 capacity, const struct stack_layout *layout,
                                __u64 *wake) {
  void *e = reserve(header + sizeof(struct stack_copy) + capacity, ROOM_FOR_STACKS, wake);
  if (!e) return 0;
  struct stack_copy *copy = e + header;
  __u64 chunk = chunk_bytes(capacity);
  copy->layout = *layout;
  // Read from the ring, of which the verifier knows nothing, so that all turns look alike to it.
  const volatile struct stack_layout *l = &copy->layout;
#pragma nounroll
  for (__u64 at = 0; at < capacity; at += chunk) {
    __u64 is_near = (__s64)(at - l->far_at) >> 63;
    barrier_var(is_near);
    __u64 from = (l->start & is_near) | ((l->far_start - l->far_at) & ~is_near);
    bpf_probe_read_user((char *)(copy + 1) + at, chunk, (void *)(from + at));
    if (at + chunk >= l->far_at + l->far_length) break;
  }
  return e;
}

// A page fault or a pool's malloc may come while a return probe hides an outer call's caller.
INLINE void note_returns(struct task_struct *task, struct hidden_returns *hidden) {
  struct return_instance *pending = BPF_CORE_READ(task, utask, return_instances);
  hidden->trampoline = 0;
  if (!pending) return;
  hidden->trampoline = BPF_CORE_READ(task, mm, uprobes_state.xol_area, vaddr);
#pragma unroll
  for (int i = 0; i < sizeof hidden->returns / sizeof *hidden->returns; i++) {
    hidden->returns[i].entry_sp = BPF_CORE_READ(pending, stack);
    hidden->returns[i].address = BPF_CORE_READ(pending, orig_ret_vaddr);
    pending = BPF_CORE_READ(pending, next);
  }
}

// The verifier wants a constant size for each reservation.
INLINE void *reserve_sample(__u64 *regs, __u64 sp, struct extent *extent, __u64 tls_bytes,
                            __u64 header, bool may_sleep, __u64 *wake) {
  struct task_struct *task = bpf_get_current_task_btf();
  bool is_main = BPF_CORE_READ(task, pid) == BPF_CORE_READ(task, tgid);
  find_extent(task, sp, is_main ? 0 : tls_bytes, extent);
  HIDE_FROM_VERIFIER(extent);
  if (may_sleep) {
    fault_in_range(sp, extent->bytes);
    fault_in_range(extent->far_start, extent->far_bytes);
  }
  struct stack_layout layout;
  void *e = 0;
#define IF_FITS(capacity)                     \
  if (lay_out(&layout, extent, sp, capacity)) \
  e = reserve_with_stack(header, capacity, &layout, wake)
  IF_FITS(MIN_STACK_BYTES);
  else IF_FITS(2 << 10);
  else IF_FITS(4 << 10);
  else IF_FITS(8 << 10);
  else IF_FITS(16 << 10);
  else IF_FITS(32 << 10);
  else IF_FITS(64 << 10);
  else IF_FITS(128 << 10);
  else IF_FITS(MAX_STACK_BYTES);
  if (e) {
    struct stack_copy *copy = e + header;
    bpf_probe_read_kernel(copy->registers, REGISTER_WORDS * 8, regs);
    copy->thread_pointer = is_main ? 0 : THREAD_POINTER(task);
    note_returns(task, &copy->hidden);
    return e;
  }
  e = reserve(header, ROOM_FOR_SAMPLES, wake);
  if (e) count_drop(DROP_STACK);
  return e;
}

INLINE void lose_sample(struct process *process, const struct sample_event *sample) {
  __u64 size = sample->size, weight_q16 = (sample->weight ?: size) << 16;
  if (!sample->weight && size && size < interval) weight_q16 = fixed_weight(size, interval);
  weight_q16 <<= sample->thinning_shift;
  count_drop(DROP_SAMPLE);
  __sync_fetch_and_add(&process->lost_bytes, (weight_q16 + (1 << 15)) >> 16);
  __sync_fetch_and_add(&process->lost_objects_q16, size ? weight_q16 / size : 1 << 16);
  if (sample->moved_from.address || sample->pool.old) lose_free(process);
}

// A block enters the live set only together with its event.
INLINE void send_sample(__u64 *regs, struct process *process, struct sample_event *sample) {
  sample->event = (struct event){EVENT_SAMPLE, 0, process->owner, bpf_ktime_get_ns()};
  spend(process, process->sample_cost);
  struct extent named = {};
  capture(process->pid, sample->event.time, regs[REG_SP], &named);
  __u64 wake;
  struct sample_event *e = reserve_sample(regs, regs[REG_SP], &named, process->tls_bytes,
                                          sizeof *sample, are_uprobes_sleepable, &wake);
  if (!e) return lose_sample(process, sample);
  *e = *sample;
  bpf_get_current_comm(e->thread, sizeof e->thread);
  if (process->allocations_only) {
    e->untracked = true;
  } else if (!sample->pool.change) {
    struct block_key key = {sample->event.owner, sample->address};
    __u64 *earlier = bpf_map_lookup_elem(&live, &key);
    if (earlier) {
      e->replaced_stamp = *earlier;
      *earlier = sample->event.time;
      count_drop(DROP_MISSED_FREE);
    } else if (add_live(&key, &sample->event.time)) {
      e->untracked = true;
      count_drop(DROP_LIVE_SET_FULL);
    }
  }
  bpf_ringbuf_submit(e, wake);
}
