// Reads the kernel's RSS counters.
//
// From Linux 6.2 each is a percpu_counter: a shared count, plus a remainder on each CPU of up to
// max(32, 2 * CPUs) pages. Before that the remainders are per thread.
#pragma once
#include "maps.h"

enum { RSS_COUNTERS = 4 };

INLINE bool has_percpu_counters(void) { return !bpf_core_type_exists(struct mm_rss_stat); }

// The count without the remainders. A macro, since CO-RE needs a constant index.
#define READ_BATCHED_COUNT(mm, kind)             \
  (has_percpu_counters()                         \
       ? BPF_CORE_READ(mm, rss_stat[kind].count) \
       : BPF_CORE_READ((struct mm_struct___6_1 *)(mm), rss_stat.count[kind].counter))

// The verifier allows no arithmetic on a map's pointers, so this copies one to a scalar.
INLINE __u64 convert_to_scalar(void *pointer) {
  __u64 address = 0;
  bpf_probe_read_kernel(&address, sizeof address, &pointer);
  return address;
}

// Reads one CPU's copy of a per-CPU counter. cpu_offset is that CPU's element of cpu_offsets.
//
// __per_cpu_offset is only in kallsyms, which may be hidden. But the element is itself per-CPU
// data, so its address minus the map's per-CPU pointer is the same offset.
INLINE __s64 read_remainder(__u64 counters, __u64 *cpu_offset) {
  if (!cpu_offset) return 0;
  if (!*cpu_offset) {
    struct bpf_array *array = (void *)convert_to_scalar(&cpu_offsets);
    __u64 percpu_pointer = 0;
    bpf_core_read(&percpu_pointer, sizeof percpu_pointer, &array->pptrs);
    *cpu_offset = convert_to_scalar(cpu_offset) - percpu_pointer;
  }
  __s32 remainder = 0;
  bpf_probe_read_kernel(&remainder, sizeof remainder, (void *)(counters + *cpu_offset));
  return remainder;
}

struct rss_sum {
  __u64 counters[RSS_COUNTERS];
  __s64 pages[RSS_COUNTERS];
};

static long add_remainders(__u64 cpu, struct rss_sum *sum) {
  __u32 key = 0;
  __u64 *cpu_offset = bpf_map_lookup_percpu_elem(&cpu_offsets, &key, cpu);
#pragma unroll
  for (int i = 0; i < RSS_COUNTERS; i++)
    sum->pages[i] += read_remainder(sum->counters[i], cpu_offset);
  return 0;
}

INLINE __u64 clamp_to_zero(__s64 count) { return count > 0 ? count : 0; }

// Visits every CPU, so it is too slow for the path of an unsampled fault.
INLINE void read_usage(struct mm_struct *mm, struct usage *usage) {
  struct rss_sum sum = {.pages = {READ_BATCHED_COUNT(mm, 0), READ_BATCHED_COUNT(mm, 1),
                                  READ_BATCHED_COUNT(mm, 2), READ_BATCHED_COUNT(mm, 3)}};
  if (has_percpu_counters()) {
    sum.counters[0] = (__u64)BPF_CORE_READ(mm, rss_stat[0].counters);
    sum.counters[1] = (__u64)BPF_CORE_READ(mm, rss_stat[1].counters);
    sum.counters[2] = (__u64)BPF_CORE_READ(mm, rss_stat[2].counters);
    sum.counters[3] = (__u64)BPF_CORE_READ(mm, rss_stat[3].counters);
    bpf_loop(cpu_count, add_remainders, &sum, 0);
  }
  *usage = (struct usage){clamp_to_zero(sum.pages[MM_ANONPAGES]),
                          clamp_to_zero(sum.pages[MM_SHMEMPAGES]),
                          clamp_to_zero(sum.pages[MM_FILEPAGES]),
                          clamp_to_zero(sum.pages[MM_SWAPENTS]),
                          BPF_CORE_READ(mm, data_vm),
                          BPF_CORE_READ(mm, hiwater_rss)};
}

// RssShmem in pages, with the current thread's or CPU's remainder only. The total is approximate,
// but it changes by exactly the number of pages that this thread maps.
INLINE __s64 read_local_shared_pages(struct task_struct *task) {
  struct mm_struct *mm = task->mm;
  __s64 pages = READ_BATCHED_COUNT(mm, MM_SHMEMPAGES);
  if (has_percpu_counters()) {
    __u32 key = 0;
    __u64 counters = (__u64)BPF_CORE_READ(mm, rss_stat[MM_SHMEMPAGES].counters);
    return pages + read_remainder(counters, bpf_map_lookup_elem(&cpu_offsets, &key));
  }
  if (!bpf_core_field_exists(task->rss_stat)) return pages;
  return pages + task->rss_stat.count[MM_SHMEMPAGES];
}
