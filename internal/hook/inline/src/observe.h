// Handles the libc functions that change what the hook may do. Since it sees these calls, a sample
// needs no system call to find out about filters, guard pages, limits or thread names.
#pragma once
#include "calls.h"
#include "connect.h"
#include "seccomp.h"

// In the order of shape.ObservedFunctions.
enum observed_function {
  OBSERVE_SYSCALL = 1,
  OBSERVE_PRCTL,
  OBSERVE_MPROTECT,
  OBSERVE_PKEY_MPROTECT,
  OBSERVE_MMAP,
  OBSERVE_MUNMAP,
  OBSERVE_MADVISE,
  OBSERVE_MLOCKALL,
  OBSERVE_SETRLIMIT,
  OBSERVE_PRLIMIT,
  OBSERVE_FORK,
  OBSERVE_PTHREAD_SETNAME,
  OBSERVE_DLOPEN,
  OBSERVE_DLCLOSE,
};

struct observed_call {
  const struct hook *hook;
  word *args;
  struct caller caller;
};

static bool has_generated_code;
// Set from a dlclose until the next dlopen.
static bool has_unloaded_code;
// Set while MAY_COPY is denied only because a filter is expected.
static bool expects_filter;

// Calls the real function, and leaves its result for dispatch to return.
static long call_next(const struct observed_call *call) {
  word mark = reversed(call->caller.mark_register);
  return call->args[0] = call_marked(call->args, call->hook->next, mark).first;
}

static void send_maps(bool needs_text) {
  if (!LOAD(allocprof_sends_maps)) return;
  struct writer w = begin_writing(false);
  if (w.ring && is_permitted(MAY_MAP)) write_maps(w, needs_text);
  end_critical_section();
}

// A record of the mappings comes before each dlclose, and before the next dlopen. So no sample is
// named by a list from after its code was replaced.
static void observe_loading(bool unloads) {
  struct writer w = begin_writing(false);
  if (w.ring) COUNT(*(unloads ? &w.ring->unloads : &w.ring->loads), 1);
  if (w.ring && LOAD(allocprof_slow_clock)) publish_time_bound(w);
  end_critical_section();
  bool had_unloaded = __atomic_exchange_n(&has_unloaded_code, unloads, __ATOMIC_ACQ_REL);
  if (unloads || had_unloaded) send_maps(unloads);
}

// Ends all system calls before a filter is installed, and then permits those that it allows.
// `filter` is null for strict mode. It is read only once the kernel has accepted it.
static word observe_seccomp(const struct observed_call *call, const struct filter *filter) {
  send_maps(false);
  open_ring();
  __atomic_fetch_add(&allocprof_suspensions, 1, __ATOMIC_SEQ_CST);
  wait_for_critical_sections(0);
  if ((int)call_next(call) >= 0) {
    word denied = filter ? find_denied_permissions(filter) : ALL_PERMISSIONS;
    if (TAKE(expects_filter)) __atomic_fetch_and(&allocprof_denied, ~MAY_COPY, __ATOMIC_SEQ_CST);
    deny(denied);
    COUNT(allocprof_filter_count, 1);
    export_permissions(get_permissions());
    struct writer w = begin_writing(false);
    if (w.ring && denied & (MAY_MAP | MAY_CONNECT)) STORE(w.ring->sandboxed, true);
    end_critical_section();
  }
  decrement_counter(&allocprof_suspensions);
  return 0;
}

// A process sets no_new_privs in order to install a filter, which it may do without libc.
static void expect_filter(void) {
  open_ring();
  word denied = __atomic_fetch_or(&allocprof_denied, MAY_COPY, __ATOMIC_SEQ_CST);
  if (!(denied & MAY_COPY)) STORE(expects_filter, true);
  wait_for_critical_sections(0);
}

static word observe_naming(const struct observed_call *call, word pointer, const char *name) {
  if ((int)call_next(call) == 0) set_thread_name(get_thread_id(pointer), name);
  return 0;
}

static word observe_prctl(const struct observed_call *call, const word *args) {
  enum { SECCOMP_MODE_FILTER = 2 };
  switch ((int)args[0]) {
    case PR_SET_SECCOMP:
      return observe_seccomp(call, args[1] == SECCOMP_MODE_FILTER ? (void *)args[2] : NULL);
    case PR_SET_NAME:
      return observe_naming(call, thread_pointer(), (char *)args[1]);
    case PR_SET_NO_NEW_PRIVS:
      expect_filter();
      break;
    case PR_SET_TSC:
      if ((int)args[1] != PR_TSC_SIGSEGV) break;
      deny(MAY_READ_CLOCK);
      wait_for_critical_sections(0);
  }
  return call->hook->next;
}

// Adds the part of a range that lies in the live part of the caller's stack, or in the main stack.
// With `protects`, any other range may be in another thread's stack. Of a large one, only the first
// page is added, where every direct read ends, so that a heap's reservations do not fill the set.
static void observe_unreadable(word start, word size, word sp, bool protects) {
  enum { SMALL_RANGE_BYTES = 64 << 10 };
  word top = LOAD(allocprof_stack_top), end = start + size;
  if (end < start) return;
  bool in_main_stack = end <= top && top - start <= MAIN_STACK_BYTES;
  bool in_own_stack = start > sp && end - sp <= MAIN_STACK_BYTES && end - sp <= known_bytes(sp);
  if (!in_main_stack && !in_own_stack) {
    if (!protects) return;
    if (size > SMALL_RANGE_BYTES) end = start + PAGE_BYTES;
  }
  // Another thread may be copying the range. One that stays in its critical section delays only one
  // call.
  static bool has_timed_out;
  if (add_guards(start, end) && !in_own_stack && !LOAD(has_timed_out)) {
    STORE(has_timed_out, !wait_for_critical_sections(0));
  }
}

static word observe_mlockall(const struct observed_call *call) {
  STORE(allocprof_locked, true);
  shrink_ring();
  if ((int)call_next(call) != 0) return 0;
  // The hook's pages must not use up RLIMIT_MEMLOCK.
  struct writer w = begin_writing(false);
  if (verify_permission(MAY_MAP | MAY_UNLOCK)) {
    system_call(MUNLOCK, (word)__ehdr_start, allocprof_own_end - __ehdr_start, 0, 0);
    if (w.ring) system_call(MUNLOCK, (word)w.ring, ring_bytes(w.segments), 0, 0);
  }
  end_critical_section();
  return 0;
}

static word observe_limit(const struct observed_call *call, int resource, word new_limit) {
  if (resource != RLIMIT_AS || !new_limit) return call->hook->next;
  if ((int)call_next(call) == 0) shrink_ring();
  return 0;
}

// The child makes its ring at once, before it can enter a sandbox.
static word observe_fork(const struct observed_call *call) {
  if (!LOAD(allocprof_interval)) return call->hook->next;
  COUNT(allocprof_seed, HASH);
  COUNT(allocprof_forking, 1);
  if ((int)call_next(call) != 0) {
    decrement_counter(&allocprof_forking);
    return 0;
  }
  // The kernel has zeroed these only if the parent has made a ring.
  allocprof_confirmed = allocprof_attached = allocprof_unreachable = 0;
  allocprof_users = allocprof_suspensions = allocprof_locked = allocprof_attach_timeout = 0;
  allocprof_wait_ended = allocprof_missed = allocprof_ring_errno = 0;
  allocprof_undelivered = allocprof_undelivered_bytes = 0;
  open_ring();
  STORE(allocprof_forking, 0);
  return 0;
}

static word observe_system_call(const struct observed_call *call, long number, const word *args) {
  enum { SECCOMP_SET_MODE_FILTER = 1 };
  word sp = call->caller.sp;
  switch (number) {
    case PRCTL:
      return observe_prctl(call, args);
    case SECCOMP:
      if ((unsigned)args[0] > SECCOMP_SET_MODE_FILTER) break;
      return observe_seccomp(call, (unsigned)args[0] ? (void *)args[2] : NULL);
    case MLOCKALL:
      return observe_mlockall(call);
    case SETRLIMIT:
      return observe_limit(call, args[0], args[1]);
    case PRLIMIT:
      return observe_limit(call, args[1], args[2]);
    case MPROTECT:
    case PKEY_MPROTECT:
      if (args[2] & PROT_EXEC) STORE(has_generated_code, true);
      if (!(args[2] & PROT_READ) || (number == PKEY_MPROTECT && (int)args[3] > 0)) {
        observe_unreadable(args[0], args[1], sp, true);
      }
      break;
    case MMAP:
      if (args[2] & PROT_EXEC) STORE(has_generated_code, true);
      if (args[3] & MAP_FIXED && !(args[2] & PROT_READ)) {
        observe_unreadable(args[0], args[1], sp, true);
      }
      break;
    case MUNMAP:
      observe_unreadable(args[0], args[1], sp, false);
      break;
    case MADVISE:
      if ((int)args[2] == MADV_GUARD_INSTALL) observe_unreadable(args[0], args[1], sp, true);
  }
  return call->hook->next;
}

// Returns as dispatch does.
static __attribute__((noinline)) word observe_call(const struct hook *hook, word *args,
                                                   struct caller caller) {
  static const short numbers[] = {
      [OBSERVE_PRCTL] = PRCTL,       [OBSERVE_MPROTECT] = MPROTECT,
      [OBSERVE_MMAP] = MMAP,         [OBSERVE_PKEY_MPROTECT] = PKEY_MPROTECT,
      [OBSERVE_MUNMAP] = MUNMAP,     [OBSERVE_MADVISE] = MADVISE,
      [OBSERVE_MLOCKALL] = MLOCKALL, [OBSERVE_SETRLIMIT] = SETRLIMIT,
      [OBSERVE_PRLIMIT] = PRLIMIT,
  };
  struct observed_call call = {hook, args, caller};
  switch (hook->observed) {
    case OBSERVE_SYSCALL:
      return observe_system_call(&call, args[0], args + 1);
    case OBSERVE_FORK:
      return observe_fork(&call);
    case OBSERVE_PTHREAD_SETNAME:
      // On arm64, only a preloaded library can find the thread pointer of a pthread_t.
      if (CONTROL_BLOCK_STEP < 0 && !pthread_offset) return hook->next;
      return observe_naming(&call, args[0] + pthread_offset, (char *)args[1]);
    case OBSERVE_DLOPEN:
    case OBSERVE_DLCLOSE:
      observe_loading(hook->observed == OBSERVE_DLCLOSE);
      return hook->next;
    default:
      return observe_system_call(&call, numbers[hook->observed], args);
  }
}
