// Which system calls the hook may make. A seccomp filter may kill the process for any call, so each
// is first evaluated against every filter: allocprof evaluates those that the process has at the
// attach, and observe.h those that it installs later.
#pragma once
#include "state.h"

enum permission {
  MAY_MAP = 1,         // read /proc, and map or unmap memory
  MAY_CONNECT = 2,     // make a ring, and send it
  MAY_COPY = 4,        // have the kernel read memory that may be unmapped
  MAY_READ_CLOCK = 8,  // use the precise clock
  MAY_UNLOCK = 16,     // call munlock
  MAY_SLEEP = 32,      // call ppoll
  ALL_PERMISSIONS = 63,
};

// allocprof writes what the earlier filters allow. Only the hook adds to what is denied.
extern SHARED word allocprof_allowed, allocprof_denied;
// The number of filters that have been evaluated.
extern SHARED word allocprof_filter_count;
// The number of threads that are installing a filter, during which nothing is permitted.
extern SHARED word allocprof_suspensions;
// The number of critical sections in progress. Every use of the ring, every read of a stack and
// every system call is inside one.
extern SHARED word allocprof_users;
extern SHARED word allocprof_locked;  // the process has called mlockall

static inline word get_permissions(void) {
  return LOAD(allocprof_allowed) & ~__atomic_load_n(&allocprof_denied, __ATOMIC_SEQ_CST);
}

static inline bool is_permitted(word permissions) {
  return !__atomic_load_n(&allocprof_suspensions, __ATOMIC_SEQ_CST) &&
         (get_permissions() & permissions) == permissions;
}

static inline void deny(word permissions) {
  __atomic_fetch_or(&allocprof_denied, permissions, __ATOMIC_SEQ_CST);
}

// A signal handler may have forked since the increment, which zeroes the counter in the child.
static inline void decrement_counter(word *counter) {
  for (word count = LOAD(*counter); count && !REPLACE(*counter, count, count - 1);) {
  }
}

static inline void begin_critical_section(void) {
  __atomic_fetch_add(&allocprof_users, 1, __ATOMIC_SEQ_CST);
}

static inline void end_critical_section(void) { decrement_counter(&allocprof_users); }

// Spins until only the caller's own_count critical sections are left. Returns false after a
// timeout, since a thread may have been stopped inside one.
static inline bool wait_for_critical_sections(word own_count) {
  enum { TIMEOUT_NANOSECONDS = 100000000 };
  word start = 0;
  while (__atomic_load_n(&allocprof_users, __ATOMIC_SEQ_CST) > own_count) {
    if (!LOAD(allocprof_clock)) return false;  // an injected hook has none until it is enabled
    word time = now(CLOCK_MONOTONIC_COARSE);
    start = start ?: time;
    if (time - start > TIMEOUT_NANOSECONDS) return false;
    relax();
  }
  return true;
}

#define UNKNOWN_FILTER_COUNT (-1UL)

// Returns the number of the thread's seccomp filters. It makes only calls that the dynamic loader
// makes.
static inline word count_filters(void) {
  static const char field[] = "\nSeccomp_filters:\t";
  char text[256];
  word matched = 0, count = 0;
  long file = open_file("/proc/thread-self/status"), length = 0;
  if (file < 0) return UNKNOWN_FILTER_COUNT;
  for (bool done = false;
       !done && (length = system_call(READ, file, (word)text, sizeof text, 0)) > 0;) {
    for (const char *c = text; c < text + length && !done; c++) {
      if (field[matched]) {
        matched = *c == field[matched] ? matched + 1 : *c == '\n';
      } else if (*c != '\n') {
        count = count * 10 + (*c - '0');
      } else {
        done = true;
      }
    }
  }
  system_call(CLOSE, file, 0, 0, 0);
  return length < 0 ? UNKNOWN_FILTER_COUNT : count;  // a kernel without seccomp has no such field
}

// Is is_permitted, after a check for filters that were installed without libc. `permissions` must
// include MAY_MAP.
static inline bool verify_permission(word permissions) {
  if (!is_permitted(permissions)) return false;
  word count = count_filters();
  if (count == UNKNOWN_FILTER_COUNT || count <= LOAD(allocprof_filter_count)) return true;
  STORE(allocprof_allowed, 0);
  return false;
}
