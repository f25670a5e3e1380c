// What the page sampler reads of the current task: its registers, system call, counts and mappings.
#pragma once
#include "lifecycle.h"

enum {
  VM_WRITE = 0x2,
  VM_EXEC = 0x4,
  VM_SHARED = 0x8,
  VM_GROWSDOWN = 0x100,
  VM_NORESERVE = 0x200000,
  VM_HUGETLB = 0x400000,
  VM_NOHUGEPAGE = 0x40000000
};
enum { MADV_DONTNEED = 4, MADV_REMOVE = 9 };
enum {
  PROT_EXEC = 4,
  MAP_ANONYMOUS = 0x20,
  MAP_SHARED = 1,
  MAP_FIXED = 0x10,
  MREMAP_FIXED = 2,
  VM_UNMAPPED_AREA_TOPDOWN = 1,
  TMPFS_MAGIC = 0x01021994
};

// The context of a perf event's program, struct bpf_perf_event_data.
struct perf_context {
  __u64 registers[PERF_REGISTER_WORDS], period, address;
};

INLINE struct mm_struct *current_mm(void) {
  struct task_struct *task = bpf_get_current_task_btf();
  return task->mm;
}

INLINE __u32 current_visible_pid(void) { return visible_pid((void *)bpf_get_current_task()); }

// As they were when the thread entered the kernel.
INLINE __u64 *user_registers(void) { return (__u64 *)bpf_task_pt_regs(bpf_get_current_task_btf()); }

INLINE __u64 user_register(int word) {
  __u64 value = 0;
  bpf_probe_read_kernel(&value, sizeof value, user_registers() + word);
  return value;
}

// Negative if the thread is in none.
INLINE __s64 current_syscall(void) { return (__s32)user_register(REG_SYSCALL); }

INLINE __u64 syscall_argument(int position) {
  const int words[] = SYSCALL_ARGUMENTS;
  return user_register(words[position]);
}

struct mapping {
  __u64 start, end, page_offset, flags, filesystem;  // which is 0 for no file
};

INLINE void read_mapping(struct vm_area_struct *vma, struct mapping *m) {
  struct file *file = BPF_CORE_READ(vma, vm_file);
  *m = (struct mapping){BPF_CORE_READ(vma, vm_start), BPF_CORE_READ(vma, vm_end),
                        BPF_CORE_READ(vma, vm_pgoff), BPF_CORE_READ(vma, vm_flags),
                        file ? BPF_CORE_READ(file, f_inode, i_sb, s_magic) : 0};
}

static long copy_mapping(struct task_struct *task, struct vm_area_struct *vma, struct mapping *m) {
  read_mapping(vma, m);
  return 0;
}

// Looks an address up in the kernel's maple tree, with no lock, so the result needs checking. A
// node has its parent, then the last address of each slot but one, then the slots.
INLINE struct vm_area_struct *search_mappings(struct mm_struct *mm, __u64 address) {
  enum { MAX_DEPTH = 6, NODE_BYTES = 256, LEAF = 1, WITH_GAPS = 3, PIVOTS = 15, FEWER_PIVOTS = 9 };
  __u64 entry = (__u64)BPF_CORE_READ(mm, mm_mt.ma_root), pivots[PIVOTS];
#pragma nounroll
  for (int depth = 0; depth < MAX_DEPTH; depth++) {
    __u64 *node = (__u64 *)(entry & -NODE_BYTES), type = entry >> 3 & 15, slot = 0;
    __u64 count = type == WITH_GAPS ? FEWER_PIVOTS : PIVOTS;
    bpf_probe_read_kernel(pivots, sizeof pivots, node + 1);
    // Counts the pivots below the address, without a branch. One that is not in use is 0, and the
    // slots that follow the last hold kernel addresses.
#pragma unroll
    for (int i = 0; i < PIVOTS; i++) slot += ((pivots[i] - address) & ~(pivots[i] - 1)) >> 63;
    bpf_probe_read_kernel(&entry, sizeof entry, node + 1 + count + slot);
    if (type == LEAF) break;
  }
  return (struct vm_area_struct *)entry;
}

// The kernel's own search comes second. At a fault it raises an interrupt to release its lock,
// which takes 10 µs in a virtual machine, and it may be called only once for each event.
INLINE void find_mapping(struct task_struct *task, __u64 address, struct mapping *m) {
  struct mm_struct *mm = task->mm;
  if (bpf_core_field_exists(mm->mm_mt)) {
    struct vm_area_struct *vma = search_mappings(mm, address);
    read_mapping(vma, m);
    if (BPF_CORE_READ(vma, vm_mm) == mm && address - m->start < m->end - m->start) return;
  }
  *m = (struct mapping){.flags = VM_WRITE};
  if (bpf_core_enum_value_exists(enum bpf_func_id___local, BPF_FUNC_find_vma___local))
    bpf_find_vma(task, address, copy_mapping, m, 0);
}

// glibc maps a thread's arena on a boundary of its size, and a large block behind a header. The
// kernel joins neighbouring blocks into one mapping.
INLINE bool is_glibcs(const struct mapping *m, __u64 address) {
  const __u64 arena_bytes = 64 << 20, mapped_flag = 2, low_bits = 4095;
  __u64 arena = address & -arena_bytes, at = m->start;
  if (m->flags & VM_NORESERVE || !m->end) {
    __u64 state = read_user_word(arena) & (arena_bytes - 1), size = read_user_word(arena + 16);
    return arena >= m->start && state && state < low_bits && size && size <= arena_bytes;
  }
#pragma nounroll
  for (int i = 0; i < 8 && at <= address; i++) {
    __u64 size = read_user_word(at + 8);
    // A block's header is written after its first fault, which Go knows by its stack.
    if ((size & low_bits) != mapped_flag || size == mapped_flag) return false;
    at += size - mapped_flag;
  }
  return true;
}

// Sets *m and the kind of memory, or returns false for what is never anonymous or shared. While
// another thread changes the mappings they may be unreadable, and the address alone must tell.
INLINE bool classify(__u64 address, struct mapping *m, struct page_event *e) {
  struct task_struct *task = bpf_get_current_task_btf();
  find_mapping(task, address, m);
  bool copies = (m->flags & (VM_WRITE | VM_SHARED)) == VM_WRITE;
  if (m->flags & VM_HUGETLB || (!copies && m->filesystem != TMPFS_MAGIC)) return false;
  struct mm_struct *mm = current_mm();
  // The C library puts a thread's own data at the top of its stack. The kernel may join that
  // mapping with the next, but marks it.
  const __u64 slack = 1 << 20, usual_stack = 8 << 20;
  __u64 sp = user_register(REG_SP), thread = THREAD_POINTER(task),
        heap = BPF_CORE_READ(mm, start_brk), main = BPF_CORE_READ(mm, start_stack);
  bool in_stack = address < thread && sp < thread && sp < address + slack;
  bool is_stack = m->end ? in_stack && m->start <= sp && thread < m->end &&
                               (m->end - thread < slack || m->flags & VM_NOHUGEPAGE)
                         : (in_stack && thread - sp < usual_stack) || main - address < usual_stack;
  if (!copies)
    e->memory = MEMORY_SHARED;
  else if (m->flags & VM_GROWSDOWN || is_stack)
    e->memory = MEMORY_STACK;
  else if (address - heap < BPF_CORE_READ(mm, brk) - heap ||
           (!m->filesystem && is_glibcs(m, address)))
    e->memory = MEMORY_HEAP;
  else
    e->memory = m->flags & VM_NORESERVE ? MEMORY_UNRESERVED : MEMORY_ANON;
  return true;
}
