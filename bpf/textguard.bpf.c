// Stops a process that unmaps or replaces text with uprobes in it, before it returns to user mode.
// See internal/hook/uprobe/textguard.
#include "kernel.h"

char program_license[] SEC("license") = "Dual MIT/GPL";

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct inode___guard {
  long long i_size;
};
struct file___guard {
  struct inode___guard *f_inode;
};
struct mm_struct___guard {
  unsigned long start_code, end_code;
};
struct vm_area_struct___guard {
  unsigned long vm_start, vm_end, vm_flags, vm_pgoff;
  struct mm_struct___guard *vm_mm;
  struct file___guard *vm_file;
  void *anon_vma;
};
struct task_struct___guard {
  struct task_struct *real_parent;
};
struct pt_regs___x86 {
  unsigned long orig_ax, di, si, dx, r10, r8;
};
struct pt_regs___arm64 {
  __u64 regs[31], orig_x0;
  __s32 syscallno;
};
#pragma clang attribute pop

enum { VM_EXEC = 4, MAP_FIXED = 0x10, MREMAP_FIXED = 2, SIGSTOP = 19, EBUSY = 16 };
enum { CONTINUE_LOOP, END_LOOP, MAX_VMA_LOOKUPS = 1024 };

const volatile struct guard_settings {
  __u64 pid_namespace, page_size;
  __u64 sys_mmap, sys_mremap, sys_munmap;
} settings;

// The size identifies the file, since its inode and device vary with the view on overlayfs and
// btrfs. Each watched process also has a key with size 0.
struct watch_key {
  __u64 pid, file_size;
};

// The file offsets of the first and the last probe.
struct watch_range {
  __u64 first, last;
};

struct replacement {
  // key.pid is pid, or its parent if the process has inherited its breakpoints.
  struct watch_key key;
  __u32 pid, tid;
  // bias plus a file offset is an address. [start, end) is the replaced part of the mapping.
  __u64 bias, start, end;
};

struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(max_entries, 8192);
  __type(key, struct watch_key);
  __type(value, struct watch_range);
} watches SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 1 << 16);
  __type(value, struct replacement);
} replacements SEC(".maps");

// Returns the thread's ID in allocprof's PID namespace, or 0.
INLINE __u32 get_thread_id(struct task_struct *task) {
  struct pid *pid = BPF_CORE_READ(task, thread_pid);
  __u64 level_count = BPF_CORE_READ(pid, level) + 1;
  void *first = (void *)pid + bpf_core_field_offset(struct pid, numbers);
#pragma nounroll
  for (__u64 level = 0; level <= MAX_PID_NS_LEVEL; level++) {
    barrier_var(level_count);  // keeps the constant bound visible to the verifier
    if (level >= level_count) return 0;
    struct upid *id = first + level * bpf_core_type_size(struct upid);
    if (BPF_CORE_READ(id, ns, ns.inum) == settings.pid_namespace) return BPF_CORE_READ(id, nr);
  }
  return 0;
}

// The range of addresses whose contents the current system call removes.
struct removal {
  __u64 start, end;
  // dlclose unmaps a library's data along with its text, which is no replacement.
  bool may_be_dlclose;
};

INLINE struct task_struct *get_current_task(void) { return bpf_get_current_task_btf(); }

// Returns false unless the current system call is one that can replace text.
INLINE bool find_removal(struct removal *removal) {
  void *regs = (void *)bpf_task_pt_regs(get_current_task());
  struct pt_regs___x86 *x86 = regs;
  struct pt_regs___arm64 *arm = regs;
#define REGISTER(x86_name, arm_name) \
  (bpf_core_field_exists(x86->di) ? x86->x86_name : arm->arm_name)
  __u64 number = REGISTER(orig_ax, syscallno), flags = REGISTER(r10, regs[3]);
  __u64 start = REGISTER(di, orig_x0), length = REGISTER(si, regs[1]);
  if (number == settings.sys_mremap && flags & MREMAP_FIXED) {
    start = REGISTER(r8, regs[4]);
    length = REGISTER(dx, regs[2]);
  } else if (number != settings.sys_munmap &&
             (number != settings.sys_mmap || !(flags & MAP_FIXED))) {
    return false;
  }
  removal->start = start;
  removal->end = (start + length + settings.page_size - 1) & -settings.page_size;
  removal->may_be_dlclose = number == settings.sys_munmap;
  return true;
}

INLINE __u32 get_process_id(struct task_struct *task) {
  return get_thread_id(BPF_CORE_READ(task, group_leader));
}

// Returns the current process's ID if it is watched, else its parent's if that is, else 0.
INLINE __u32 find_watched_pid(void) {
  struct task_struct___guard *task = (void *)bpf_get_current_task();
  struct watch_key key = {get_process_id((void *)task)};
  if (!key.pid || bpf_map_lookup_elem(&watches, &key)) return key.pid;
  key.pid = get_process_id(BPF_CORE_READ(task, real_parent));
  return bpf_map_lookup_elem(&watches, &key) ? key.pid : 0;
}

// Only text with a private page can hold a breakpoint.
INLINE bool may_hold_breakpoints(struct vm_area_struct___guard *vma) {
  return BPF_CORE_READ(vma, vm_flags) & VM_EXEC && BPF_CORE_READ(vma, anon_vma);
}

// Stops the current process if the removal covers probed text of the mapping.
INLINE void stop_if_probed(struct vm_area_struct___guard *vma, const struct removal *removal,
                           __u32 watched_pid) {
  struct watch_key key = {watched_pid, BPF_CORE_READ(vma, vm_file, f_inode, i_size)};
  struct watch_range *probes = bpf_map_lookup_elem(&watches, &key);
  if (!probes || !key.file_size) return;
  __u64 vma_start = BPF_CORE_READ(vma, vm_start), vma_end = BPF_CORE_READ(vma, vm_end);
  bool is_program = vma_start < BPF_CORE_READ(vma, vm_mm, end_code) &&
                    BPF_CORE_READ(vma, vm_mm, start_code) < vma_end;
  if (removal->may_be_dlclose && !is_program && removal->end > vma_end) return;
  __u64 bias = vma_start - BPF_CORE_READ(vma, vm_pgoff) * settings.page_size;
  __u64 start = removal->start > vma_start ? removal->start : vma_start;
  __u64 end = removal->end < vma_end ? removal->end : vma_end;
  if (start >= end || bias + probes->last < start || end <= bias + probes->first) return;

  // No process is stopped without an event.
  struct replacement *event = bpf_ringbuf_reserve(&replacements, sizeof *event, 0);
  if (!event) return;
  struct task_struct *task = (void *)bpf_get_current_task();
  *event = (struct replacement){key, get_process_id(task), get_thread_id(task), bias, start, end};
  bpf_send_signal(SIGSTOP);
  bpf_ringbuf_submit(event, 0);
}

// The kernel calls uprobe_munmap for each mapping of a file that it splits or unmaps.
SEC("kprobe/uprobe_munmap")
int check_unmapped_file(void *regs) {
  struct pt_regs___x86 *x86 = regs;
  struct pt_regs___arm64 *arm = regs;
  void *vma = (void *)(bpf_core_field_exists(x86->di) ? BPF_CORE_READ(x86, di)
                                                      : BPF_CORE_READ(arm, regs[0]));
  struct removal removal = {};
  if (!find_removal(&removal) || !may_hold_breakpoints(vma)) return 0;
  __u32 watched_pid = find_watched_pid();
  if (watched_pid) stop_if_probed(vma, &removal, watched_pid);
  return 0;
}

struct vma_scan {
  struct removal removal;
  __u64 address;
  __u32 watched_pid;
};

static long check_vma(struct task_struct *task, struct vm_area_struct___guard *vma,
                      struct vma_scan *scan) {
  scan->address = BPF_CORE_READ(vma, vm_end);
  if (may_hold_breakpoints(vma)) stop_if_probed(vma, &scan->removal, scan->watched_pid);
  return 0;
}

// The lookup is retried while another thread holds the lock for writing.
static long check_next_vma(__u32 index, struct vma_scan *scan) {
  long error = bpf_find_vma(get_current_task(), scan->address, check_vma, scan, 0);
  return error == -EBUSY || (!error && scan->address < scan->removal.end) ? CONTINUE_LOOP
                                                                          : END_LOOP;
}

// For a kernel without kprobes. The arguments are the address space and whether the lock is for
// writing.
SEC("raw_tp/mmap_lock_start_locking")
int check_locked_range(__u64 *args) {
  struct vma_scan scan = {};
  if (!args[1] || !find_removal(&scan.removal)) return 0;
  scan.address = scan.removal.start;
  scan.watched_pid = find_watched_pid();
  if (scan.watched_pid) bpf_loop(MAX_VMA_LOOKUPS, check_next_vma, &scan, 0);
  return 0;
}
