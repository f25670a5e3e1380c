// Builds and installs seccomp filters.
#pragma once
#include "common.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define LOAD_NUMBER BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define RETURN_FOR(name, action) \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), RETURN(action)
#define ALLOW(name) RETURN_FOR(name, SECCOMP_RET_ALLOW)
#define FILTER(rules) (&(struct sock_fprog){sizeof rules / sizeof *rules, rules})

// Makes a system call without libc, so that the hook cannot observe it.
static inline long call_kernel(long number, long first, long second, long third) {
#ifdef __x86_64__
  register long r10 __asm__("r10") = 0, r8 __asm__("r8") = 0;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(first), "S"(second), "d"(third), "r"(r10), "r"(r8)
                   : "rcx", "r11", "memory");
  return number;
#else
  register long x0 __asm__("x0") = first, x1 __asm__("x1") = second, x2 __asm__("x2") = third;
  register long x3 __asm__("x3") = 0, x4 __asm__("x4") = 0, x8 __asm__("x8") = number;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x8) : "memory");
  return x0;
#endif
}

static inline void install_filter(const struct sock_fprog *filter) {
  REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, filter));
}

// Like Docker's, this filter returns an error for some calls, and tests the arguments of socket.
static inline void install_container_filter(void) {
  enum { AF_VSOCK_NUMBER = 40, DENY = SECCOMP_RET_ERRNO | EPERM };
  struct sock_filter rules[] = {
      LOAD_NUMBER,
      RETURN_FOR(bpf, DENY),
      RETURN_FOR(mount, DENY),
      RETURN_FOR(setns, DENY),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 6),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16),
      BPF_STMT(BPF_ST, 3),
      BPF_STMT(BPF_LDX | BPF_MEM, 3),
      BPF_STMT(BPF_MISC | BPF_TXA, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_VSOCK_NUMBER, 0, 1),
      RETURN(DENY),
      RETURN(SECCOMP_RET_ALLOW),
  };
  install_filter(FILTER(rules));
}

// This filter allows what the dynamic loader and a forking test program need, and kills for the
// rest.
static inline void install_allow_list(void) {
  struct sock_filter rules[] = {
      LOAD_NUMBER,
      ALLOW(read),
      ALLOW(write),
      ALLOW(brk),
      ALLOW(mmap),
      ALLOW(munmap),
      ALLOW(mprotect),
      ALLOW(exit_group),
      ALLOW(execve),
      ALLOW(openat),
      ALLOW(close),
      ALLOW(newfstatat),
      ALLOW(fstat),
      ALLOW(pread64),
      ALLOW(faccessat),
      ALLOW(set_tid_address),
      ALLOW(rseq),
      ALLOW(prlimit64),
      ALLOW(getrandom),
      ALLOW(set_robust_list),
      ALLOW(readlinkat),
      ALLOW(lseek),
      ALLOW(clone),
      ALLOW(wait4),
#ifdef __x86_64__
      ALLOW(access),
      ALLOW(arch_prctl),
      ALLOW(readlink),
#endif
      RETURN(SECCOMP_RET_KILL_PROCESS),
  };
  install_filter(FILTER(rules));
}
