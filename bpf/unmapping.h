// Reports the ranges that a process unmaps, discards or moves.
//
// Each event is sent before another thread can map the range again. A program on the system calls
// themselves would slow every one that the host makes, so there are two other sets of attach
// points: the tracepoint mmap_lock_released from Linux 6.14, and kprobes before.
#pragma once
#include "populate.h"

// Sends a PAGES_GONE or PAGES_MOVED event for length bytes at start, unless it changes no sample.
INLINE void send_range_change(struct paged *process, struct page_event *e, __u64 start,
                              __u64 length) {
  if (page_end(start) != start) return;  // the system call fails with EINVAL
  e->start = start;
  e->end = page_end(start + length);
  if (e->change == PAGES_MOVED ? e->to == e->start && e->to_end >= e->end
                               : !holds_selected(e->start, e->end))
    return;
  e->event.time = bpf_ktime_get_ns();
  read_usage(current_mm(), &process->usage);
  send_pages(e, ROOM_FOR_FREES);
}

INLINE bool discards_pages(int advice) { return advice == MADV_DONTNEED || advice == MADV_REMOVE; }

// A plugin may be deleted within milliseconds of its mmap, and Go otherwise polls for mappings.
INLINE void wake_reader(void) {
  void *record = bpf_ringbuf_reserve(&ring, 8, 0);
  if (record) bpf_ringbuf_discard(record, BPF_RB_FORCE_WAKEUP);
}

// Where a thread's mmap, mremap or shmat puts its mapping, if the kernel chooses.
SEC("raw_tp/vm_unmapped_area")
int on_placement(__u64 *args) {
  __u32 pid;
  if (!current_paged(&pid)) return 0;
  __s64 call = current_syscall();
  if (call != SYS_MMAP && call != SYS_MREMAP && call != SYS_SHMAT) return 0;
  struct placement *placement = bpf_task_storage_get(&placements, bpf_get_current_task_btf(), 0,
                                                     BPF_LOCAL_STORAGE_GET_F_CREATE);
  if (!placement) return count_drop(DROP_PAGE), 0;
  struct vm_unmapped_area_info *search = (void *)args[1];
  __u64 address = args[0], length = page_end(syscall_argument(call == SYS_MMAP ? 1 : 2));
  if (call == SYS_SHMAT) length = BPF_CORE_READ(search, length);
  // To align a mapping for huge pages, the kernel looks for more room than it needs.
  __u64 padding = BPF_CORE_READ(search, length) - length;
  if (padding && !(padding & (padding - 1)))
    address = BPF_CORE_READ(search, flags) & VM_UNMAPPED_AREA_TOPDOWN
                  ? (address + padding) & -padding
                  : (address + padding - 1) & -padding;
  bool failed = args[0] >= -4095ULL;
  *placement = (struct placement){address, length, !failed};
  return 0;
}

// Consumes the placement of the current system call. Its length is 0 if the kernel chose none, and
// its address is then requested_address.
INLINE struct placement consume_placement(__u64 requested_address) {
  struct placement *placement = bpf_task_storage_get(&placements, bpf_get_current_task_btf(), 0, 0);
  if (!placement || !placement->is_new) return (struct placement){requested_address};
  placement->is_new = false;
  return *placement;
}

// Sets e->start and e->end to the range that a finished mmap has replaced, if any.
INLINE void read_mmap(struct page_event *e) {
  __u64 flags = syscall_argument(3);
  if (!follow_all && syscall_argument(2) & PROT_EXEC && !(flags & MAP_ANONYMOUS)) wake_reader();
  struct placement placement = consume_placement(syscall_argument(0));
  struct fault_state *state = get_fault_state(bpf_get_current_task_btf());
  if (state) state->populate_start = placement.address;
  // A fault on existing shared memory keeps the sample at its address, so a new shared mapping must
  // remove those that shmdt has left.
  if (!(flags & MAP_FIXED) && !(flags & MAP_SHARED && placement.length)) return;
  e->start = placement.address;
  e->end = e->start + syscall_argument(1);
}

// Fills in what the current system call has unmapped or moved. Returns false if it is of another
// kind.
INLINE bool read_range_change(struct paged *process, __s64 call, bool is_write_lock,
                              struct page_event *e) {
  switch (call) {
    case SYS_MMAP:
      if (is_write_lock) read_mmap(e);
      return is_write_lock;
    case SYS_SHMAT: {
      struct placement placement = consume_placement(0);
      e->start = placement.address;
      e->end = e->start + placement.length;
      return is_write_lock;
    }
    case SYS_BRK:
      e->start = page_end(current_mm()->brk);
      e->end = process->brk;
      process->brk = e->start;
      return e->start < e->end;
    case SYS_MREMAP:
      if (!is_write_lock) return false;
      e->change = PAGES_MOVED;
      e->to = consume_placement(syscall_argument(3) & MREMAP_FIXED ? syscall_argument(4)
                                                                   : syscall_argument(0))
                  .address;
      e->to_end = e->to + page_end(syscall_argument(2));
      break;
    case SYS_MADVISE:
      if (!discards_pages(syscall_argument(2))) return false;
      break;
    case SYS_MUNMAP:
      break;
    default:
      return false;
  }
  e->start = syscall_argument(0);
  e->end = e->start + syscall_argument(1);
  return true;
}

// Each system call that changes mappings or populates them ends by releasing this lock.
SEC("raw_tp/mmap_lock_released")
int on_unlock(__u64 *args) {
  struct page_event e = {.event.kind = EVENT_PAGES, .change = PAGES_GONE};
  struct paged *process = current_paged(&e.event.pid);
  if (!process || (void *)args[0] != current_mm()) return 0;
  bool is_write_lock = args[1] & 1;
  __s64 call = current_syscall();
  if (call < 0) return 0;
  if (read_range_change(process, call, is_write_lock, &e))
    send_range_change(process, &e, e.start, e.end - e.start);
  else if (!is_write_lock)
    sample_populated_at_unlock(process, call, &e);
  return 0;
}

// Before Linux 6.14, an enabled mmap_lock_released formats a cgroup path at every release, in every
// process, before any BPF program runs. These kprobes replace it there. They depend on internal
// signatures, which are those of Linux 5.15 to 6.13.

// Excludes the teardown and the setup of an address space in exit and exec.
INLINE bool is_live_mapping(__u64 vma) {
  return BPF_CORE_READ((struct vm_area_struct *)vma, vm_mm) == current_mm() && !is_in_exec();
}

// unmap_vmas(tlb, [tree,] vma, start, end, ...) serves munmap, brk, shmdt, mremap and MAP_FIXED.
SEC("kprobe/unmap_vmas")
int on_unmap(__u64 *regs) {
  struct page_event e = {.event.kind = EVENT_PAGES, .change = PAGES_GONE};
  struct paged *process = current_paged(&e.event.pid);
  if (!process) return 0;
  __u64 args[] = ARGUMENTS(regs);
  bool has_tree = bpf_core_field_exists(struct mm_struct, mm_mt);
  __u64 vma = has_tree ? args[2] : args[1];
  __u64 start = has_tree ? args[3] : args[2], end = has_tree ? args[4] : args[3];
  if (is_live_mapping(vma)) send_range_change(process, &e, start, end - start);
  return 0;
}

// move_page_tables(vma, old_address, new_vma, new_address, length, ...)
SEC("kprobe/move_page_tables")
int on_move(__u64 *regs) {
  struct page_event e = {.event.kind = EVENT_PAGES, .change = PAGES_MOVED};
  struct paged *process = current_paged(&e.event.pid);
  if (!process) return 0;
  __u64 args[] = ARGUMENTS(regs);
  e.to = args[3];
  e.to_end = args[3] + args[4];
  if (is_live_mapping(args[0])) send_range_change(process, &e, args[1], args[4]);
  return 0;
}

// do_madvise(mm, start, length, advice)
SEC("kprobe/do_madvise")
int on_madvise(__u64 *regs) {
  struct page_event e = {.event.kind = EVENT_PAGES, .change = PAGES_GONE};
  struct paged *process = current_paged(&e.event.pid);
  if (!process) return 0;
  __u64 args[] = ARGUMENTS(regs);
  if ((void *)args[0] == current_mm() && discards_pages(args[3]))
    send_range_change(process, &e, args[1], args[2]);
  return 0;
}

// uprobe_mmap(vma) is called for file mappings only, after perf has recorded the mapping.
SEC("kprobe/uprobe_mmap")
int on_file_mapping(__u64 *regs) {
  __u32 pid;
  if (!current_paged(&pid)) return 0;
  __u64 args[] = ARGUMENTS(regs);
  struct vm_area_struct *vma = (void *)args[0];
  if (current_syscall() == SYS_MMAP && BPF_CORE_READ(vma, vm_flags) & VM_EXEC) wake_reader();
  return 0;
}

// Before Linux 6.16, sched_process_exit fires after the address space is gone. This is the last
// point at which its counters are readable, unless the OOM reaper has emptied it.
SEC("kprobe/exit_mm_release")
int on_mm_release(__u64 *regs) {
  __u32 pid;
  struct paged *process = current_paged(&pid);
  struct task_struct *task = bpf_get_current_task_btf();
  if (process && task->mm && !task->signal->oom_mm) read_usage(task->mm, &process->usage);
  return 0;
}
