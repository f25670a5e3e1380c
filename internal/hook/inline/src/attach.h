// A new process that cannot make a ring would lose its samples until allocprof has attached, so its
// first sample waits for that.
#pragma once
#include "connect.h"

// Sleeps for an instant, or spins if a filter forbids that. Unlike nanosleep, ppoll needs no
// restart_syscall after a stop.
static void sleep_briefly(bool has_known_filters) {
  struct timespec duration = {0, 250000};
  begin_critical_section();
  if (has_known_filters && is_permitted(MAY_SLEEP)) system_call(PPOLL, 0, 0, (word)&duration, 0);
  end_critical_section();
  relax();
}

// Returns for how many nanoseconds after `start` the process may wait. In another time namespace,
// the deadline is implausible.
static word get_attach_timeout(word start) {
  const word max_timeout = 500000000, max_remaining = 10 * max_timeout;
  word timeout = LOAD(allocprof_attach_timeout);
  if (timeout) return timeout;
  word remaining = LOAD(allocprof_wait_deadline) - start;
  if (remaining > max_remaining) return 0;
  return remaining < max_timeout ? remaining : max_timeout;
}

static bool needs_attach(void) { return !LOAD(allocprof_ring) && !LOAD(allocprof_wait_ended); }

static __attribute__((noinline)) void wait_for_attach(void) {
  word start = now(CLOCK_MONOTONIC_COARSE), timeout = get_attach_timeout(start);
  if (timeout) open_ring();  // the fork may not have been observed
  if (timeout && needs_attach()) {
    begin_critical_section();
    bool has_known_filters = verify_permission(MAY_MAP | MAY_SLEEP);
    end_critical_section();
    while (needs_attach() && now(CLOCK_MONOTONIC_COARSE) - start < timeout) {
      sleep_briefly(has_known_filters);
    }
  }
  STORE(allocprof_wait_ended, true);
}
