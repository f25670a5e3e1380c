// Copies one of a process's seccomp filters. ptrace gives them only to a tracer that has
// CAP_SYS_ADMIN and no filter of its own. See internal/process/proc/seccomp.go.
#include "kernel.h"

char program_license[] SEC("license") = "Dual MIT/GPL";

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sock_fprog_kern___seccomp {
  __u16 len;
  void *filter;
};
struct bpf_prog___seccomp {
  struct sock_fprog_kern___seccomp *orig_prog;
};
struct seccomp_filter___seccomp {
  struct seccomp_filter___seccomp *prev;
  struct bpf_prog___seccomp *prog;
};
struct seccomp___seccomp {
  struct seccomp_filter___seccomp *filter;
};
struct task_struct___seccomp {
  struct seccomp___seccomp seccomp;
};
struct bpf_iter__task {
  struct task_struct___seccomp *task;
};
#pragma clang attribute pop

enum { MAX_DEPTH = 32, MAX_INSTRUCTIONS = 4096 };

// The caller sets min_address and clears the rest. The result is the filter with the lowest address
// from there on. length is 0 if the kernel has not kept its instructions.
struct filter_query {
  __u64 min_address;
  __u64 address, length;
  __u64 too_deep;  // a thread has more than MAX_DEPTH filters
} query;

__u64 instructions[MAX_INSTRUCTIONS];

// Global, so that the verifier checks it once and not for each depth.
__noinline int consider_filter(__u64 address) {
  if (address < query.min_address || (query.address && address >= query.address)) return 0;
  struct seccomp_filter___seccomp *filter = (void *)address;
  struct sock_fprog_kern___seccomp *program = BPF_CORE_READ(filter, prog, orig_prog);
  void *source = BPF_CORE_READ(program, filter);
  __u64 length = BPF_CORE_READ(program, len);
  query.address = address;
  query.length = 0;
  barrier_var(length);
  if (length <= MAX_INSTRUCTIONS && !bpf_probe_read_kernel(instructions, length * 8, source)) {
    query.length = length;
  }
  return 0;
}

SEC("iter/task")
int copy_filter(struct bpf_iter__task *ctx) {
  struct task_struct___seccomp *task = ctx->task;
  if (!task) return 0;
  struct seccomp_filter___seccomp *filter = BPF_CORE_READ(task, seccomp.filter);
  for (int depth = 0; depth < MAX_DEPTH && filter; depth++) {
    consider_filter((__u64)filter);
    filter = BPF_CORE_READ(filter, prev);
  }
  if (filter) query.too_deep = true;
  return 0;
}
