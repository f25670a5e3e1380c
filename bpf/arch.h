// The calling convention. A uprobe's context is the user's registers, taken here as plain words.
#pragma once
#include "kernel.h"

INLINE __u64 read_user_word(__u64 address) {
  __u64 word = 0;
  bpf_probe_read_user(&word, sizeof word, (void *)address);
  return word;
}

#if defined(__TARGET_ARCH_x86)
enum { R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI };
enum { REG_RESULT = RAX, REG_PC = 16, REG_SP = 19, REGISTER_WORDS = 20 };
enum { RETURN_POPS = 8, REG_SYSCALL = 15, PERF_REGISTER_WORDS = 21 };
enum { SYS_MMAP = 9, SYS_MUNMAP = 11, SYS_BRK = 12, SYS_MREMAP = 25, SYS_MADVISE = 28 };
enum { SYS_SHMAT = 30, SYS_EXECVE = 59, SYS_EXECVEAT = 322, SYS_MLOCK = 149, SYS_MLOCK2 = 325 };
enum { SYS_READ = 0, SYS_PREAD = 17, SYS_READV = 19, SYS_PREADV = 295, SYS_PREADV2 = 327 };
enum { SYS_IO_SUBMIT = 209 };
#define SYSCALL_ARGUMENTS {RDI, RSI, RDX, R10, R8}
#define ARGUMENTS(regs) {regs[RDI], regs[RSI], regs[RDX], regs[RCX], regs[R8], regs[R9]}
#define RETURN_ADDRESS(regs) read_user_word(regs[REG_SP])
#define CALLEE_SAVED(regs) (regs[RBX] + regs[RBP] + regs[R12] + regs[R13] + regs[R14] + regs[R15])
#define THREAD_POINTER(task) BPF_CORE_READ(task, thread.fsbase)
#elif defined(__TARGET_ARCH_arm64)
enum { REG_RESULT = 0, REG_LR = 30, REG_SP = 31, REG_PC = 32, REGISTER_WORDS = 33 };
enum { RETURN_POPS = 0, REG_SYSCALL = 35, PERF_REGISTER_WORDS = 34 };
enum { SYS_SHMAT = 196, SYS_BRK = 214, SYS_MUNMAP = 215, SYS_MREMAP = 216, SYS_EXECVE = 221 };
enum { SYS_MMAP = 222, SYS_MADVISE = 233, SYS_EXECVEAT = 281, SYS_MLOCK = 228, SYS_MLOCK2 = 284 };
enum { SYS_READ = 63, SYS_PREAD = 67, SYS_READV = 65, SYS_PREADV = 69, SYS_PREADV2 = 286 };
enum { SYS_IO_SUBMIT = 2 };
#define SYSCALL_ARGUMENTS {34, 1, 2, 3, 4}  // the first is orig_x0
#define ARGUMENTS(regs) {regs[0], regs[1], regs[2], regs[3], regs[4], regs[5]}
// The high bits may hold a signature.
#define RETURN_ADDRESS(regs) (regs[REG_LR] & ((1ULL << 48) - 1))
#define CALLEE_SAVED(regs) (regs[19] + regs[20] + regs[21] + regs[22] + regs[23] + regs[24])
#define THREAD_POINTER(task) BPF_CORE_READ(task, thread.uw.tp_value)
#endif
