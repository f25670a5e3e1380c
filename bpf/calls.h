// Follows allocator calls from entry to result, and decides which to sample.
#pragma once
#include "pools.h"

// One hit of a probe.
struct hit {
  __u64 *regs;
  struct process *process;
  const struct site *site;
  struct traps *cpu;
  __u32 site_index;
};

INLINE struct thread *current_thread(const struct process *process) {
  struct thread *thread =
      bpf_task_storage_get(&threads, bpf_get_current_task_btf(), 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
  if (!thread) {
    count_drop(DROP_THREAD_STATE);
  } else if (thread->owner != process->owner) {
    thread->owner = process->owner;
    thread->depth = thread->jumper.sp = 0;
  }
  return thread;
}

INLINE bool is_own_thread(const struct process *process) {
  struct thread *thread = bpf_task_storage_get(&threads, bpf_get_current_task_btf(), 0, 0);
  return thread && thread->owner == process->owner;
}

INLINE void free_block(const struct hit *hit, __u64 address) {
  if (hit->process->pools) send_pool_free(hit->process, hit->site, address);
  if (hit->site->resets) return;
  struct block block = take_block(hit->process, address, hit->regs[REG_SP]);
  if (block.address) send_free(hit->process, block);
}

// Threads share the countdown of their CPU. One that is preempted here puts back a value that
// others have used meanwhile, which is still a fair draw.
INLINE bool countdown_fires(struct traps *cpu, __u64 size) {
  if (size >= interval || interval == 1) return true;
  // The first countdown is drawn too: any fixed start misjudges short-lived processes.
  __s64 left = (cpu->countdown ?: draw_countdown(bpf_get_prandom_u32(), interval)) - size;
  cpu->countdown = left > 0 ? left : 0;
  return left <= 0;
}

// Inner calls run the countdown like any other and are told apart only when it fires. That leaves
// no bias, as the countdown has no memory, and spares unsampled calls this look-up.
INLINE bool is_inner_call(const struct hit *hit) {
  __u64 caller = RETURN_ADDRESS(hit->regs);
  struct inner_return in_file = {hit->site->file, caller - hit->regs[REG_PC] + hit->site->offset};
  struct inner_return in_process = {hit->process->owner, caller};
  return bpf_map_lookup_elem(&inner_returns, &in_file) ||
         bpf_map_lookup_elem(&inner_returns, &in_process);
}

INLINE bool returns_to(const struct hit *hit, __u64 return_address) {
  __u64 caller = RETURN_ADDRESS(hit->regs);
  // A return probe may have put its trampoline in the caller's place.
  return caller == return_address || is_trampoline(caller);
}

// Whether this entry is the end of a jump from the function entered last, and so the same call.
// Where a fiber switch has made the thread forget, the second entry replaces the first.
INLINE bool arrived_by_jump(const struct hit *hit, const struct jumper *last,
                            const struct call *call) {
  if (last->sp != hit->regs[REG_SP] || last->callee_saved != CALLEE_SAVED(hit->regs) ||
      hit->site_index == last->first_site || hit->site_index == last->last_site ||
      call->pointer != last->pointer || call->size < last->size)
    return false;
  return returns_to(hit, last->return_address);
}

INLINE __u64 argument(__u64 *regs, __u8 position) {
  __u64 arguments[NO_ARGUMENT + 1] = ARGUMENTS(regs);
  return arguments[position & NO_ARGUMENT];
}

INLINE __u64 requested_size(const struct hit *hit) {
  __u64 size = argument(hit->regs, hit->site->size_arg);
  if (hit->site->count_arg == NO_ARGUMENT) return size;
  __u64 count = argument(hit->regs, hit->site->count_arg), most = -1ULL / (count ?: 1);
  barrier_var(most);  // or the compiler calls a 128-bit multiply, which BPF lacks
  return size > most ? -1ULL : size * count;
}

INLINE bool *had_jumper(struct process *process, __u64 sp) {
  return &process->had_jumper[sp / 16 % JUMPER_BUCKETS];
}

// Handles the usual call with no helper: one that is not sampled, has no old block, and is on a
// stack pointer at which nothing else has happened. Returns false for any other.
INLINE bool count_down(const struct hit *hit) {
  __u64 sp = hit->regs[REG_SP];
  if (hit->process->pools || hit->site->may_jump || hit->site->pointer_arg != NO_ARGUMENT ||
      *calls_near(hit->process, sp) || *had_jumper(hit->process, sp))
    return false;
  __u64 size = requested_size(hit), countdown = hit->cpu->countdown;
  if (size >= countdown || size >= interval) return false;
  hit->cpu->countdown = countdown - size;
  return true;
}

// A pool's call of malloc is an allocation of its own. No other inner call is.
INLINE enum pool_change pool_change_of(const struct hit *hit, bool within_pool) {
  if (within_pool && !hit->site->pooled) return POOL_GROW;
  if (is_inner_call(hit)) return POOL_NONE;
  return hit->site->pooled ? POOL_ALLOC_OBJECT : POOL_ALLOC_BLOCK;
}

// Returns whether the call needs its return probe.
INLINE bool enter_call(const struct hit *hit) {
  struct thread *thread = current_thread(hit->process);
  if (!thread) return false;
  const struct site *site = hit->site;
  __u64 sp = hit->regs[REG_SP];
  struct call call = {
      .size = requested_size(hit),
      .pointer = argument(hit->regs, site->pointer_arg),
  };
  struct jumper *jumper = &thread->jumper;
  if (arrived_by_jump(hit, jumper, &call)) {
    jumper->last_site = hit->site_index;
    if (!site->may_jump) jumper->sp = 0;
    struct call *outer = find_call(hit->process, sp);
    if (!outer || outer->return_probe) return false;
    return outer->return_probe = site->return_probe;
  }
  if (site->may_jump && !*had_jumper(hit->process, sp)) *had_jumper(hit->process, sp) = true;
  if (site->may_jump)
    *jumper =
        (struct jumper){sp,           RETURN_ADDRESS(hit->regs), CALLEE_SAVED(hit->regs), call.size,
                        call.pointer, hit->site_index,           hit->site_index};
  else if (sp >= jumper->sp)
    jumper->sp = 0;

  // Forget the old block on entry: once realloc frees it, another thread may be handed its address.
  call.old = take_block(hit->process, call.pointer, sp);
  if (call.old.address) thread->realloc_sp = sp;
  struct call *earlier = find_call(hit->process, sp);
  if (earlier) abandon_call(hit->process, sp, earlier);
  bool pools = hit->process->pools;
  if (pools) {
    bool within_pool = is_within_pool_call(hit->process, thread, sp);
    call.pool_change = pool_change_of(hit, within_pool);
    call.outer_pool_sp = within_pool ? thread->pool_sp : 0;
    call.pool = argument(hit->regs, site->pool_arg);
  }
  call.sampled = countdown_fires(hit->cpu, call.size) && hit->process->sampling &&
                 (pools ? call.pool_change : !is_inner_call(hit)) &&
                 call_survives_thinning(hit->process, hit->regs, hit->process->period, call.size,
                                        &call.thinning_shift);
  if (call.pool_change == POOL_ALLOC_BLOCK && call.size < MIN_POOL_BLOCK && !call.sampled &&
      !call.pointer)
    call.pool_change = POOL_NONE;
  if (!call.sampled && !call.old.address && !call.pool_change) return false;
  if (call.pool_change) thread->pool_sp = site->pooled ? sp : 0;
  call.out = argument(hit->regs, site->out_arg);
  call.has_out = site->out_arg != NO_ARGUMENT;
  call.in_place = site->in_place;
  call.return_probe = site->return_probe;
  call.return_address = RETURN_ADDRESS(hit->regs);
  call.time = bpf_ktime_get_ns();
  return add_call(hit->process, sp, &call) && site->return_probe;
}

// Applies a finished call to the live set. Returns whether `sample` is to be sent.
INLINE bool settle(struct process *process, bool sampled, const struct sample_event *sample) {
  bool failed = !sample->address && sample->size;
  if (sample->address && sampled) return true;
  if (sample->pool.change && !failed) send_unsampled(process, sample);
  if (!sample->moved_from.address) return false;
  struct block_key key = {process->owner, sample->moved_from.address};
  if (!failed)
    send_free(process, sample->moved_from);
  else if (add_live(&key, &sample->moved_from.stamp))
    lose_free(process);
  return false;
}

// `sp` is the stack pointer as it was at the call's entry.
INLINE bool finish_call(const struct hit *hit, __u64 sp, struct sample_event *sample) {
  struct thread *thread = current_thread(hit->process);
  if (thread && thread->jumper.sp == sp) thread->jumper.sp = 0;
  struct call *found = find_call(hit->process, sp);
  if (!found) return false;
  sample->at_exit = hit->site->action == ACTION_EXIT;
  // Functions may share an exit. Where a return probe is armed, its trampoline hides the caller.
  if (sample->at_exit && found->return_probe) return false;
  // An exit may be in a helper that others call too, and meet a call that was left long ago.
  if (sample->at_exit && !returns_to(hit, found->return_address)) {
    count_drop(DROP_UNPAIRED_CALL);
    abandon_call(hit->process, sp, found);
    return false;
  }
  // All that is needed of the call is read before its removal, with no copy: the stack is scarce.
  __u64 result = hit->regs[REG_RESULT];
  barrier_var(result);  // or one load may serve both the context and the stack, which is refused
  if (hit->site->action == ACTION_EXIT && hit->site->pointer_arg != NO_ARGUMENT)
    result = argument(hit->regs, hit->site->pointer_arg);
  if (found->has_out) result = (int)result ? 0 : read_user_word(found->out);
  if (found->in_place) result = result >= found->size ? found->pointer : 0;
  sample->address = result;
  sample->size = found->size;
  sample->thinning_shift = found->thinning_shift;
  sample->moved_from = found->old;
  if (found->pool_change) {
    sample->pool.old = found->pointer, sample->pool.pool = found->pool;
    sample->pool.entered = found->time, sample->pool.change = found->pool_change;
    if (thread) thread->pool_sp = found->outer_pool_sp;
  }
  bool sampled = found->sampled;
  if (!remove_call(hit->process, sp)) return false;  // Go evicted it, and counts that
  end_move(hit->process, sample->moved_from.address);
  return settle(hit->process, sampled, sample);
}
