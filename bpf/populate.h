// Finds the pages that get_user_pages faults in, which raises no perf event. It serves
// MAP_POPULATE, mlock, MADV_POPULATE_WRITE, every form of direct I/O, and drivers that pin memory.
#pragma once
#include "faults.h"

INLINE __u64 read_page_index(__u64 page) {
  if (bpf_core_field_exists(struct folio, index)) return BPF_CORE_READ((struct folio *)page, index);
  return BPF_CORE_READ((struct page *)page, index);
}

INLINE struct anon_vma_chain *get_chain(struct rb_node *node) {
  return (void *)((__u64)node - bpf_core_field_offset(struct anon_vma_chain, rb));
}

// Returns the address of an anonymous page, or 0, from its anon_vma's interval tree. The tree is
// read with no lock, so the result needs checking.
INLINE __u64 find_anonymous_address(struct anon_vma *anon_vma, __u64 index) {
  enum { MAX_DEPTH = 24 };
  if (!bpf_core_field_exists(struct anon_vma_chain, rb_subtree_last)) return 0;
  struct rb_node *node = BPF_CORE_READ(anon_vma, rb_root.rb_root.rb_node);
#pragma nounroll
  for (int depth = 0; depth < MAX_DEPTH && node; depth++) {
    struct anon_vma_chain *chain = get_chain(node);
    struct vm_area_struct *vma = BPF_CORE_READ(chain, vma);
    __u64 start = BPF_CORE_READ(vma, vm_start);
    __u64 offset = (index - BPF_CORE_READ(vma, vm_pgoff)) << page_shift;
    if (offset < BPF_CORE_READ(vma, vm_end) - start) return start + offset;
    struct rb_node *left = BPF_CORE_READ(node, rb_left);
    chain = get_chain(left);
    node = left && BPF_CORE_READ(chain, rb_subtree_last) >= index ? left
                                                                  : BPF_CORE_READ(node, rb_right);
  }
  return 0;
}

INLINE void set_range(struct page_event *e, __u64 start, __u64 length) {
  e->start = start & -1ULL << page_shift;
  e->end = page_end(start + length);
}

INLINE __u64 count_allocated_pages(const struct page_allocation *allocation) {
  return allocation->earlier_pages + (1ULL << allocation->order);
}

// Sets e's range to the pages that were allocated in m, since the others were resident before. The
// last allocation, at index, gives the end, and the new pages are taken to be contiguous.
INLINE bool locate_allocated(struct page_event *e, const struct page_allocation *allocation,
                             __u64 index, const struct mapping *m) {
  __u64 offset = (index - m->page_offset) << page_shift;
  if (offset >= m->end - m->start) return false;
  __u64 allocated_bytes = count_allocated_pages(allocation) << page_shift;
  e->end = m->start + offset + (1ULL << (page_shift + allocation->order));
  e->start = e->end - m->start > allocated_bytes ? e->end - allocated_bytes : m->start;
  return true;
}

// Samples what the current thread has populated since its last event. e has the requested range,
// which is only a guess from the system call's arguments unless is_range_exact.
INLINE void sample_populated(struct paged *process, struct fault_state *state, struct page_event *e,
                             bool is_range_exact) {
  struct task_struct *task = bpf_get_current_task_btf();
  if (state->fault_count == count_faults(task)) return;
  state->fault_count = count_faults(task);
  struct page_allocation *allocation = &state->allocation;
  __u64 index = allocation->page ? read_page_index(allocation->page) : 0;
  __u64 page_mapping = consume_allocation(task, allocation);
  bool is_anonymous = page_mapping & PAGE_MAPPING_ANON;
  __s64 shared_pages = update_shared_pages(task, state);
  if ((!is_anonymous && !shared_pages) || is_in_exec()) return;
  if (is_anonymous && !is_range_exact) {
    __u64 address = find_anonymous_address(get_anon_vma(page_mapping), index);
    if (address) set_range(e, address, 1);
  }
  HIDE_FROM_VERIFIER(e);
  struct mapping m;
  if (!classify(e->start, &m, e)) return;
  if (is_anonymous) {
    if (!classify_allocation(task, allocation, page_mapping, m.filesystem, e)) return;
    bool is_all_new = count_allocated_pages(allocation) << page_shift >= e->end - e->start;
    if (!locate_allocated(e, allocation, index, &m) && !is_all_new) return;
  } else {
    if (e->memory != MEMORY_SHARED) return;
    e->change = PAGES_PRESENT;
    if (e->end > m.end) e->end = m.end;  // a call may name terabytes and fail
    if (page_mapping && count_allocated_pages(allocation) == shared_pages)
      locate_allocated(e, allocation, index, &m);
  }
  if (holds_selected(e->start, e->end)) sample_pages(process, e);
}

INLINE void set_range_from_iovec(struct page_event *e, __u64 iovec) {
  set_range(e, read_user_word(iovec), read_user_word(iovec + 8));
}

// Sets e's range to the first buffer that the current system call names. Shared memory needs it,
// since a page that another process has allocated gives no address.
INLINE void read_requested_range(__s64 call, const struct fault_state *state,
                                 struct page_event *e) {
  enum { IOCB_OPCODE = 16, IOCB_BUFFER = 24, IOCB_CMD_PREADV = 7 };  // of struct iocb
  switch (call) {
    case SYS_MMAP:
      return set_range(e, state->populate_start, syscall_argument(1));
    case SYS_MLOCK:
    case SYS_MLOCK2:
    case SYS_MADVISE:
      return set_range(e, syscall_argument(0), syscall_argument(1));
    case SYS_READ:
    case SYS_PREAD:
      return set_range(e, syscall_argument(1), syscall_argument(2));
    case SYS_READV:
    case SYS_PREADV:
    case SYS_PREADV2:
      return set_range_from_iovec(e, syscall_argument(1));
    case SYS_IO_SUBMIT: {
      __u64 iocb = read_user_word(syscall_argument(2));
      bool is_vector = (__u16)read_user_word(iocb + IOCB_OPCODE) == IOCB_CMD_PREADV;
      // aio_buf and aio_nbytes have the layout of an iovec.
      return set_range_from_iovec(
          e, is_vector ? read_user_word(iocb + IOCB_BUFFER) : iocb + IOCB_BUFFER);
    }
  }
}

// For a release of the read lock in a system call, with which get_user_pages ends.
INLINE void sample_populated_at_unlock(struct paged *process, __s64 call, struct page_event *e) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct fault_state *state = get_fault_state(task);
  // A fault that is in progress releases the lock too, and its allocation is for on_fault.
  if (!state || (state->allocation.page && state->allocation.fault_count == count_faults(task)))
    return;
  read_requested_range(call, state, e);
  HIDE_FROM_VERIFIER(e);
  sample_populated(process, state, e, false);
}

// This pair serves where mmap_lock_released is too costly: see unmapping.h.
// __get_user_pages(mm, start, page_count, ...) returns the number of pages that it has covered.
SEC("kprobe/__get_user_pages")
int on_populate_entry(__u64 *regs) {
  __u32 pid;
  if (!current_paged(&pid)) return 0;
  struct fault_state *state = get_fault_state(bpf_get_current_task_btf());
  if (!state) return 0;
  __u64 args[] = ARGUMENTS(regs);
  state->is_populating = (void *)args[0] == current_mm();
  state->populate_start = args[1];
  return 0;
}

SEC("kretprobe/__get_user_pages")
int on_populate_return(__u64 *regs) {
  struct page_event e = {.event.kind = EVENT_PAGES};
  struct paged *process = current_paged(&e.event.pid);
  if (!process) return 0;
  struct fault_state *state = get_fault_state(bpf_get_current_task_btf());
  if (!state || !state->is_populating) return 0;
  state->is_populating = false;
  __s64 page_count = regs[REG_RESULT];
  if (page_count <= 0) return 0;
  set_range(&e, state->populate_start & -1ULL << page_shift, page_count << page_shift);
  sample_populated(process, state, &e, true);
  return 0;
}
