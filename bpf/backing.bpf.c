// Finds the inode whose pages a mapping has. For a file on overlayfs that is one of a layer, which
// /proc does not show from Linux 6.8. See internal/process/proc/backing.go.
#include "kernel.h"

char program_license[] SEC("license") = "Dual MIT/GPL";

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct inode___backing {
  unsigned long i_ino;
};
struct file___backing {
  struct inode___backing *f_inode;
};
struct vm_area_struct___backing {
  unsigned long vm_start, vm_end;
  struct file___backing *vm_file;
};
struct bpf_iter__task_vma {
  struct vm_area_struct___backing *vma;
};
#pragma clang attribute pop

enum { NEXT, STOP };

// The caller sets address and clears the rest.
struct backing_query {
  __u64 address;
  __u64 inode, number;
} query;

// An iterator, since bpf_find_vma takes no reference to the memory of a process that may be
// exiting.
SEC("iter/task_vma")
int find_backing(struct bpf_iter__task_vma *ctx) {
  struct vm_area_struct___backing *vma = ctx->vma;
  if (!vma || vma->vm_end <= query.address) return NEXT;
  struct file___backing *file = vma->vm_file;
  if (file && vma->vm_start <= query.address) {
    query.inode = (__u64)BPF_CORE_READ(file, f_inode);
    query.number = file->f_inode->i_ino;
  }
  return STOP;
}
