// Everything that belongs to one process alone. The kernel zeroes it in a forked child
// (MADV_WIPEONFORK), which so starts with no sampled block, no countdown and no ring.
#include "layout.h"

.macro variable name, size
  .globl \name
  .protected \name
  .type \name, @object
  .size \name, \size
\name:
  .zero \size
.endm

  .bss
#ifdef __x86_64__
#define PAGE_BITS 12
#else
#define PAGE_BITS 16
#endif
  .p2align PAGE_BITS
  variable allocprof_own, 0
  variable allocprof_filter, (1<<FILTER_BITS)
  variable allocprof_threads, (1<<(THREAD_SLOT_BITS+THREAD_SIZE_BITS))
  variable allocprof_confirmed, 8
  variable allocprof_attached, 8
  variable allocprof_unreachable, 8
  variable allocprof_ring, 8
  variable allocprof_retired, 8
  variable allocprof_maps_due, 8
  variable allocprof_undelivered, 8
  variable allocprof_undelivered_bytes, 8
  variable allocprof_overflowed, 8
  variable allocprof_overflowed_bytes, 8
  variable allocprof_stunted, 8
  variable allocprof_levels, 8
  variable allocprof_wary, 8
  variable allocprof_suspensions, 8
  variable allocprof_locked, 8
  variable allocprof_attach_timeout, 8
  variable allocprof_wait_ended, 8
  variable allocprof_missed, 8
  variable allocprof_ring_errno, 8
  .p2align 6
  variable allocprof_thinning, 16
  variable allocprof_users, 8
  .p2align 6
  variable allocprof_thinning_sites, (8*THINNING_SITE_SLOTS)
  variable allocprof_blocks, (8*BUILT_IN_SLOTS)
  variable allocprof_names, (NAME_ENTRY_BYTES*NAME_ENTRIES)
  .p2align PAGE_BITS
  variable allocprof_own_end, 0
