// The few kernel types that the programs read. CO-RE finds each field's place at load time.
#pragma once

typedef unsigned char __u8;
typedef short __s16;
typedef unsigned short __u16, __be16;
typedef int __s32;
typedef unsigned int __u32, __be32, __wsum;
typedef long long __s64;
typedef unsigned long long __u64;
typedef _Bool bool;
enum { false, true };

enum {
  BPF_MAP_TYPE_HASH = 1,
  BPF_MAP_TYPE_ARRAY = 2,
  BPF_MAP_TYPE_PROG_ARRAY = 3,
  BPF_MAP_TYPE_PERCPU_ARRAY = 6,
  BPF_MAP_TYPE_RINGBUF = 27,
  BPF_MAP_TYPE_TASK_STORAGE = 29,
};
enum { EEXIST = 17 };
enum { BPF_ANY, BPF_NOEXIST };
enum { BPF_F_NO_PREALLOC = 1, BPF_F_MMAPABLE = 1 << 10 };
enum { BPF_LOCAL_STORAGE_GET_F_CREATE = 1 };
enum { BPF_RB_AVAIL_DATA = 0 };
enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP = 2 };
enum { MM_FILEPAGES, MM_ANONPAGES, MM_SWAPENTS, MM_SHMEMPAGES };
enum bpf_func_id___local { BPF_FUNC_find_vma___local };
enum { SIGNAL_GROUP_EXIT = 4, MAX_PID_NS_LEVEL = 32 };

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

#define INLINE static __always_inline

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common {
  unsigned inum;
};
struct pid_namespace {
  struct ns_common ns;
};
struct upid {
  int nr;
  struct pid_namespace *ns;
};
struct pid {
  unsigned level;
  struct upid numbers[1];
};
struct xol_area {
  unsigned long vaddr;
};
struct uprobes_state {
  struct xol_area *xol_area;
};
struct percpu_counter {
  __s64 count;
  __s32 *counters;
};
struct task_rss_stat {  // before Linux 6.2
  int count[4];
};
struct bpf_array {
  void *pptrs[0];
};
struct page {
  struct address_space *mapping;
  unsigned long index;
};
struct folio {  // from Linux 5.16
  unsigned long index;
};
struct rb_node {
  struct rb_node *rb_right, *rb_left;
};
struct rb_root {
  struct rb_node *rb_node;
};
struct rb_root_cached {
  struct rb_root rb_root;
};
struct anon_vma_chain {
  struct vm_area_struct *vma;
  struct rb_node rb;
  unsigned long rb_subtree_last;
};
struct anon_vma {
  struct rb_root_cached rb_root;
  unsigned long num_children, num_active_vmas;
  struct anon_vma *parent;
};
struct mm_rss_stat {  // before Linux 6.2
  struct {
    __s64 counter;
  } count[4];
};
struct mm_struct___6_1 {
  struct mm_rss_stat rss_stat;
};
struct maple_tree {
  void *ma_root;
};
struct mm_struct {
  struct maple_tree mm_mt;  // from Linux 6.1
  unsigned long start_stack, start_brk, brk, data_vm, hiwater_rss;
  struct percpu_counter rss_stat[4];
  struct uprobes_state uprobes_state;
};
typedef struct {
  int counter;
} atomic_t;
struct signal_struct {
  atomic_t live;
  unsigned flags;
  int group_exit_code;
  struct mm_struct *oom_mm;
};
struct thread_struct {
  unsigned long fsbase;
  struct {
    unsigned long tp_value;
  } uw;
};
struct super_block {
  unsigned long s_magic;
};
struct inode {
  struct super_block *i_sb;
};
struct file {
  struct inode *f_inode;
};
struct vm_area_struct {
  unsigned long vm_start, vm_end, vm_pgoff, vm_flags;
  struct mm_struct *vm_mm;
  struct file *vm_file;
};
struct vm_unmapped_area_info {
  unsigned long flags, length;
};
struct return_instance {
  unsigned long stack, orig_ret_vaddr;
  struct return_instance *next;
};
struct uprobe_task {
  struct return_instance *return_instances;
};
struct task_struct {
  struct uprobe_task *utask;
  unsigned flags;
  unsigned long min_flt, maj_flt, numa_pages_migrated;
  struct task_rss_stat rss_stat;
  int pid, tgid, exit_code;
  unsigned long sas_ss_sp, sas_ss_size;
  struct mm_struct *mm;
  struct task_struct *group_leader;
  struct pid *thread_pid;
  struct signal_struct *signal;
  struct thread_struct thread;
};
#pragma clang attribute pop
