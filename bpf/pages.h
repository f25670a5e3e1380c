// Samples the pages that become resident. docs/pages.md has the method.
//
// The address space is cut into strata, and a seeded hash selects one page of each. faults.h
// reports when a selected page becomes resident, and unmapping.h when it is unmapped or moved. Go
// finds the other removals in pagemap.
#pragma once
#include "mappings.h"

enum { URGENT_SAMPLES = 16 };

INLINE __u64 mix(__u64 word) {
  word = (word ^ page_seed) * 0x9e3779b97f4a7c15;
  return (word ^ word >> 32) * 0xd6e8feb86659fd93 >> 32;
}

// The selected page of the stratum that holds an address. loader/pages.go has the same.
INLINE __u64 selected(__u64 address) {
  __u64 stratum = address >> stratum_shift;
  return stratum << stratum_shift | (mix(stratum) << page_shift & ((1ULL << stratum_shift) - 1));
}

INLINE bool holds_selected(__u64 start, __u64 end) {
  return start < end &&
         (end - start >= 2ULL << stratum_shift || selected(start) - start < end - start ||
          selected(end - 1) - start < end - start);
}

INLINE __u64 page_end(__u64 address) {
  return (address + (1ULL << page_shift) - 1) & -1ULL << page_shift;
}

// Every program of the page sampler begins with this, since it runs for the whole host.
INLINE struct paged *current_paged(__u32 *pid) {
  *pid = in_root_namespace ? bpf_get_current_pid_tgid() >> 32 : current_visible_pid();
  struct paged *process = bpf_map_lookup_elem(&paged, pid);
  return process && !process->borrowed ? process : 0;
}

// An exec builds the new program's address space under the old program's registers.
INLINE bool is_in_exec(void) {
  __s64 call = current_syscall();
  return call == SYS_EXECVE || call == SYS_EXECVEAT;
}

INLINE void send_pages(const struct page_event *e, __u64 room) {
  __u64 wake;
  struct page_event *sent = reserve(sizeof *e, room, &wake);
  if (!sent) return count_drop(DROP_PAGE);
  *sent = *e;
  bpf_ringbuf_submit(sent, wake);
}

// One that is thinned out is sent too, with no stack: it takes the place of the page's earlier
// owner.
INLINE void sample_pages(struct paged *process, struct page_event *e) {
  __u64 wake;
  HIDE_FROM_VERIFIER(e);
  e->event.time = bpf_ktime_get_ns();
  read_usage(current_mm(), &process->usage);
  e->thinned_out = !survives_thinning(&process->paid_until, page_period, e->end - e->start,
                                      1ULL << stratum_shift, &e->thinning_shift);
  if (e->thinned_out) return send_pages(e, ROOM_FOR_SAMPLES);
  __u64 sp = user_register(REG_SP);
  struct extent named = {};
  capture(e->event.pid, e->event.time, sp, &named);
  struct page_event *sent =
      reserve_sample(user_registers(), sp, &named, 0, sizeof *e, false, &wake);
  if (!sent) return count_drop(DROP_PAGE);
  *sent = *e;
  bpf_get_current_comm(sent->thread, sizeof sent->thread);
  // Go must read the mappings of a program that grows fast, before the OOM killer takes it.
  bpf_ringbuf_submit(sent, ++process->samples == URGENT_SAMPLES ? BPF_RB_FORCE_WAKEUP : wake);
}
