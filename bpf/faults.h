// Finds the pages that page faults make resident.
//
// A fault is no proof of a new page. It may only restore write access after a fork, for soft-dirty
// tracking or for userfaultfd, record a NUMA hint, swap a page in, or map a zero page. So a private
// page counts only if the faulting thread allocated it, and a shared one only if RssShmem changed.
#pragma once
#include "pages.h"

enum { FAULT_AROUND_PAGES = 16, RECENT_NANOSECONDS = 1000 * 1000 * 1000 };
enum { GFP_HIGHMEM = 0x2, GFP_ZERO = 0x100, PF_MEMALLOC = 0x800 };
// The low bits of page.mapping.
enum { PAGE_MAPPING_ANON = 1, PAGE_MAPPING_FLAGS = 3 };

INLINE struct fault_state *get_fault_state(struct task_struct *task) {
  struct fault_state *state =
      bpf_task_storage_get(&fault_states, task, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
  if (!state) count_drop(DROP_PAGE);
  return state;
}

// Includes the faults of get_user_pages, which raise no perf event.
INLINE __u64 count_faults(struct task_struct *task) { return task->min_flt + task->maj_flt; }

INLINE __u64 count_numa_migrations(struct task_struct *task) {
  return bpf_core_field_exists(task->numa_pages_migrated) ? task->numa_pages_migrated : 0;
}

SEC("raw_tp/mm_page_alloc")
int on_page_alloc(__u64 *args) {
  __u64 page = args[0], order = args[1], gfp_flags = args[2];
  __u32 pid;
  // Every user page has this flag. One that is to be pinned lacks __GFP_MOVABLE.
  if (!(gfp_flags & GFP_HIGHMEM) || !page || !current_paged(&pid)) return 0;
  struct task_struct *task = bpf_get_current_task_btf();
  // Charging the faulting page may start reclaim, in which zswap and zram allocate such pages.
  if (task->flags & PF_MEMALLOC) return 0;
  struct fault_state *state = get_fault_state(task);
  if (!state) return 0;
  struct page_allocation *last = &state->allocation;
  __u64 fault_count = count_faults(task), earlier_pages = 0;
  if (last->page) {
    earlier_pages = last->earlier_pages;
    if (last->fault_count != fault_count) earlier_pages += 1ULL << last->order;
  }
  *last = (struct page_allocation){.page = page,
                                   .earlier_pages = earlier_pages,
                                   .user_pc = user_register(REG_PC),
                                   .fault_count = fault_count,
                                   .major_fault_count = task->maj_flt,
                                   .numa_migration_count = count_numa_migrations(task),
                                   .order = order,
                                   .is_zeroed = gfp_flags & GFP_ZERO};
  return 0;
}

// Returns the `mapping` of the thread's last allocated page, and consumes that allocation. It is 0
// if there was none, if the page was freed again, or if it is the target of a NUMA migration.
INLINE __u64 consume_allocation(struct task_struct *task, struct page_allocation *allocation) {
  struct page *page = (void *)allocation->page;
  allocation->page = 0;
  if (!page || allocation->numa_migration_count != count_numa_migrations(task)) return 0;
  return (__u64)BPF_CORE_READ(page, mapping);
}

INLINE bool is_major_fault(struct task_struct *task, const struct page_allocation *allocation) {
  return task->maj_flt != allocation->major_fault_count;
}

INLINE struct anon_vma *get_anon_vma(__u64 page_mapping) {
  return (void *)(page_mapping & ~PAGE_MAPPING_FLAGS);
}

// Reports whether a parent or child process may still map pages of this anon_vma. A root is its
// own parent, and counts itself in num_children.
INLINE bool has_fork_relatives(struct anon_vma *anon_vma) {
  enum { MAX_GENERATIONS = 8 };
  if (!bpf_core_field_exists(anon_vma->num_children)) return true;
#pragma nounroll
  for (int generation = 0; generation < MAX_GENERATIONS; generation++) {
    struct anon_vma *parent = BPF_CORE_READ(anon_vma, parent);
    if (generation && BPF_CORE_READ(anon_vma, num_active_vmas)) return true;
    __u64 other_children = BPF_CORE_READ(anon_vma, num_children);
    if (generation) other_children--;
    if (parent == anon_vma) return other_children > 1;
    if (other_children) return true;
    anon_vma = parent;
  }
  return true;
}

// Sets e->change for a newly allocated anonymous page. Returns false if it replaces an old page.
INLINE bool classify_allocation(struct task_struct *task, const struct page_allocation *allocation,
                                __u64 page_mapping, bool is_file_backed, struct page_event *e) {
  e->change = PAGES_FRESH;
  if (allocation->is_zeroed) return true;
  if (!is_file_backed && is_major_fault(task, allocation)) return false;  // a swap-in
  if (allocation->order) return true;  // copy-on-write copies single pages only
  if (has_fork_relatives(get_anon_vma(page_mapping))) {
    e->change = PAGES_COPIED;
    return true;
  }
  // The kernel also copies a page that no other process maps, if it is part of a large folio.
  return is_file_backed;
}

// Returns the change in RssShmem, in pages, since this thread last called it.
INLINE __s64 update_shared_pages(struct task_struct *task, struct fault_state *state) {
  __s64 previous_pages = state->shared_pages;
  state->shared_pages = read_local_shared_pages(task);
  return state->shared_pages - previous_pages;
}

// Records e's range, and reports whether it was already recorded within the last second.
INLINE bool is_repeat(const struct page_event *e) {
  __u64 key = e->start ^ e->end << 20 ^ (__u64)e->event.pid << 42, time = bpf_ktime_get_ns();
  __u32 slot = mix(key) % RECENT_RANGES;
  struct recent_range *recent = bpf_map_lookup_elem(&recent_ranges, &slot);
  if (!recent || (recent->key == key && time - recent->time < RECENT_NANOSECONDS)) return true;
  *recent = (struct recent_range){key, time};
  return false;
}

INLINE void set_aligned_range(struct page_event *e, __u64 address, __u64 bytes) {
  e->start = address & -bytes;
  e->end = e->start + bytes;
}

// A fault on shared memory may have mapped the selected page along with its own, by fault-around or
// in a large folio. window_bytes is the aligned size that it may have covered.
INLINE bool find_neighbours(struct page_event *e, __u64 address, __u64 window_bytes) {
  __u64 neighbour = selected(address);
  if (window_bytes > 1ULL << stratum_shift) {
    set_aligned_range(e, address, window_bytes);
    neighbour = address ^ window_bytes / 2;
  } else if ((neighbour ^ address) < window_bytes) {
    set_aligned_range(e, neighbour, 1ULL << page_shift);
  } else {
    return false;
  }
  char byte;
  return !bpf_probe_read_user(&byte, 1, (void *)neighbour) && !is_repeat(e);
}

// Sets the range of shared memory that a fault may have mapped, or returns false if there is none.
INLINE bool find_shared_range(struct task_struct *task, struct paged *process,
                              struct fault_state *state, bool is_allocated, __u64 address,
                              struct page_event *e) {
  __s64 mapped_pages = update_shared_pages(task, state);
  if (is_allocated ? is_major_fault(task, &state->allocation) : !mapped_pages) return false;
  // Other threads may have mapped many pages since this one's last fault.
  __u64 process_growth_bytes = (state->shared_pages - process->shared_pages) << page_shift;
  __u64 huge_bytes = 1ULL << huge_shift;
  // The first reading includes what was mapped before the attach, which is no huge page.
  if (!process->shared_pages && !is_allocated && process_growth_bytes != huge_bytes)
    process_growth_bytes = 0;
  process->shared_pages = state->shared_pages;
  e->change = PAGES_PRESENT;
  if (mapped_pages != 1) {
    if (huge_shift && process_growth_bytes - huge_bytes / 2 < 4 * huge_bytes) {
      set_aligned_range(e, address, huge_bytes);
      return true;
    }
    __u64 window_pages = is_allocated ? 1ULL << state->allocation.order : 1;
    if (window_pages < FAULT_AROUND_PAGES) window_pages = FAULT_AROUND_PAGES;
    if (find_neighbours(e, address, window_pages << page_shift)) return true;
  }
  if (is_allocated) e->change = PAGES_FRESH;
  set_aligned_range(e, address, 1ULL << page_shift);
  return true;
}

SEC("perf_event")
int on_fault(struct perf_context *context) {
  struct page_event e = {.event.kind = EVENT_PAGES};
  struct paged *process = current_paged(&e.event.pid);
  if (!process) return 0;
  struct task_struct *task = bpf_get_current_task_btf();
  struct fault_state *state = get_fault_state(task);
  if (!state) return 0;
  struct page_allocation *allocation = &state->allocation;
  __u64 address = context->address & -1ULL << page_shift;
  __u64 page_mapping = consume_allocation(task, allocation);
  state->fault_count = count_faults(task);
  if (allocation->fault_count + 1 != state->fault_count) page_mapping = 0;
  if (page_mapping & PAGE_MAPPING_ANON)
    set_aligned_range(&e, address, 1ULL << (page_shift + allocation->order));
  else if (!find_shared_range(task, process, state, page_mapping, address, &e))
    return 0;
  if (!holds_selected(e.start, e.end) || is_in_exec()) return 0;
  // The allocation may be that of an earlier system call, such as mbind or MADV_COLLAPSE.
  if (page_mapping & PAGE_MAPPING_ANON && allocation->user_pc != user_register(REG_PC)) return 0;
  struct mapping m;
  if (!classify(address, &m, &e)) return 0;
  if (!(page_mapping & PAGE_MAPPING_ANON)) {
    if (e.memory != MEMORY_SHARED) return 0;
  } else if (!classify_allocation(task, allocation, page_mapping, m.filesystem, &e)) {
    return 0;
  }
  sample_pages(process, &e);
  return 0;
}

// A perf event ends when its CPU goes offline. Go reopens the fault events after this count
// changes.
SEC("raw_tp/cpuhp_exit")
int on_cpu_hotplug(__u64 *args) {
  __sync_fetch_and_add(&hotplug_step_count, 1);
  return 0;
}
