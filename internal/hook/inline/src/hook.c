// What the fast paths in entry_*.S leave over: samples, frees that pass the filter, nested
// calls, and the allocation functions that are less used.
//
// A block gets one draw, however the allocator's functions call each other:
// - Most functions call the real one under a mark, so the outermost draw counts.
// - malloc is too hot for that and jumps, so where it is itself a wrapper the inner draw counts.
//   So it does under operator new.
//
// No exception crosses these frames, which an unwinder cannot find when they are injected: in
// place of a function that throws its nothrow variant is called, and only if that fails is it
// jumped to.
#include "calls.h"
#include "observe.h"
#include "report.h"
#include "sampler.h"

#define MAX_STUB_AREAS 64
#define WARY_SAMPLES 1024

SHARED word allocprof_abi = 2;
SHARED word allocprof_state, allocprof_interval, allocprof_period, allocprof_wait_deadline;
SHARED word allocprof_socket, allocprof_socket_file, allocprof_owner, allocprof_token,
    allocprof_segments;
SHARED word allocprof_sends_maps, allocprof_slow_clock, allocprof_clock, allocprof_stack_top,
    allocprof_tls_bytes;
SHARED word allocprof_allowed, allocprof_denied, allocprof_filter_count, allocprof_seed;
SHARED word allocprof_forking;
word pthread_offset;
SHARED word allocprof_areas[MAX_STUB_AREAS];  // allocprof's own note of where it has put stubs

static inline word requested_size(const struct hook *hook, const word *args) {
  word size = args[hook->size];
  return hook->count >= 0 && __builtin_mul_overflow(size, args[hook->count], &size) ? -1UL : size;
}

// Returns the block that a call gave, or 0.
static inline word resulting_block(const struct hook *hook, const word *args, word value,
                                   word size) {
  if (hook->out >= 0) return (int)value == 0 ? *(word *)args[hook->out] : 0;
  if (hook->in_place) return value >= size ? args[hook->block] : 0;
  return value;
}

// Returns whether the block is a sample that this call has to report. Nothing is reported yet,
// since the call may not return, or not on this thread.
static bool begin_realloc(word old, bool nested) {
  word *slot = find_block(old);
  return change_state(slot, old, LIVE, MOVING) ||
         (slot && !nested && LOAD(*slot) == (old ^ MOVING));
}

// If fibers switch inside malloc, an inner call may find credit, take the fast path and leave no
// note of its draw.
static void stay_wary(bool switched) {
  word left = LOAD(allocprof_wary);
  if (switched || left) STORE(allocprof_wary, switched ? WARY_SAMPLES : left - 1);
}

static __attribute__((noinline)) word allocate(struct entry *entry, const struct hook *hook,
                                               struct caller caller) {
  word *args = entry->args;
  struct thread spare, *t = own_thread(&spare);
  word outer = enclosing_call(t, caller), size = requested_size(hook, args);
  STORE(t->mark, outer);
  word weight = weigh(t, size, has_made_the_draw(outer), &entry->return_address);
  // A nothrow variant may itself call the operator that it stands in for.
  bool nested = has_made_the_draw(outer) || (outer & MARK_NOTHROW && hook->throws);
  bool had_sample = hook->block >= 0 && begin_realloc(args[hook->block], nested);
  bool idle = hook->throws ? !t->interval : hook->leaf && !weight && !(outer & MARK_WATCHED);
  if (!had_sample && (nested || idle)) return hook->next;

  // A nothrow variant may run the new-handler, whose own blocks must count.
  bool watched = weight && (hook->leaf || hook->throws);
  struct call call = {t, (word *)caller.sp, *(word *)caller.sp};
  word mark = (word)&call | MARK_WHOLE | (hook->throws ? MARK_NOTHROW : 0);
  if (watched || hook->leaf) mark |= MARK_WATCHED, call.seal = seal_of(&call);
  // With no credit, an inner call comes here too, and leaves a note of its block.
  if (watched) t->reserve += t->credit, t->credit = 0;
  word pointer = thread_pointer(), key = t->key;
  STORE(t->mark, mark);
  struct result result = call_marked(args, hook->throws ? hook->nothrow_variant : hook->next, mark);
  bool moved = thread_pointer() != pointer;
  if (moved) {
    REPLACE(t->mark, mark, 0);
  } else {
    STORE(t->mark, outer);
  }

  word block = resulting_block(hook, args, result.first, size);
  if (call.inner_start <= block && block <= call.inner_end) {
    weight = 0;
  } else if (watched) {
    stay_wary(moved || (t->key == key && t->credit));
  }
  if (block) note_inner_block(outer, block, size);
  word old = had_sample ? args[hook->block] : 0;
  if (old && !block && size && !hook->frees_on_failure) {
    change_state(find_block(old), old, MOVING, LIVE);
  } else if (old || (block && weight)) {
    report_call(&(struct sample){block, size, weight, entry, moved ? own_thread(&spare) : t}, old);
  }
  if (hook->throws && !result.first && (size || hook->block < 0)) return hook->next;
  args[0] = result.first, args[1] = hook->nothrow_lacks_size ? size : result.second;
  return 0;
}

static __attribute__((noinline)) bool is_nested(struct caller caller) {
  struct thread spare;
  return has_made_the_draw(enclosing_call(own_thread(&spare), caller));
}

// Where a realloc frees its block through a hooked function, it is the realloc that reports.
static void release(word block, struct caller caller) {
  word *slot = find_block(block);
  if (!slot) return;
  if (remove_block(slot, block, LIVE) ||
      (!is_nested(caller) && remove_block(slot, block, MOVING))) {
    report_free(begin_writing(false), block);
    end_critical_section();
  }
}

void open_first_ring(void) {
  open_ring();
  bool has_ring = LOAD(allocprof_ring);
  if (!has_ring && (LOAD(allocprof_wait_ended) || !has_recent_heartbeat())) {
    allocprof_attach_timeout = 0;
  }
  if (!allocprof_attach_timeout) return;
  // It may fork before allocprof has attached to it.
  allocprof_wait_deadline = now(CLOCK_MONOTONIC_COARSE) + allocprof_attach_timeout;
  if (has_ring) allocprof_attach_timeout = 0;
}

// An exit makes no system call for a program whose first list of mappings is still complete.
void send_final_maps(bool has_new_objects) {
  if (has_new_objects || LOAD(has_generated_code)) send_maps(false);
}

// Returns a function to jump to, or else 0 with the call's two result registers at the start of
// args.
word dispatch(struct entry *entry, const struct hook *hook, word mark_register) {
  struct caller caller = {(word)&entry->return_address, mark_register};
  word *args = entry->args;
  if (__builtin_expect(allocprof_state == LOADING, 0)) {
    start();
    return hook->entry;
  }
  // A constructor that ran before ours may have found an export that nothing stands behind.
  bool unbound = hook->next == (word)allocprof_enter_any;
  if (hook->size >= 0 && unbound) return args[0] = 0, 0;
  if (hook->size >= 0) return allocate(entry, hook, caller);
  if (hook->observed && unbound) return args[0] = -1, 0;
  if (hook->observed) return observe_call(hook, args, caller);
  release(args[hook->block], caller);
  return unbound ? real_free : hook->next;
}
