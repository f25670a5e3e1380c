// Evaluates a seccomp filter for the hook's system calls.
#pragma once
#include "permissions.h"

// A system call that a permission covers. VARIES stands for an address, a size or a descriptor.
struct system_call {
  word permission, number, args[6];
};

#define VARIES 4096

// allocprof reads this table too.
SHARED const struct system_call allocprof_system_calls[] = {
    {MAY_MAP, OPENAT, {AT_FDCWD, VARIES, O_CLOEXEC}},
    {MAY_MAP, READ, {VARIES, VARIES, VARIES}},
    {MAY_MAP, CLOSE, {VARIES}},
    {MAY_MAP, MMAP, {0, VARIES, PROT_READ | PROT_WRITE, PRIVATE_MEMORY, -1}},
    {MAY_MAP, MUNMAP, {VARIES, VARIES}},
    {MAY_MAP, MADVISE, {VARIES, VARIES, MADV_DONTNEED}},
    {MAY_MAP, MADVISE, {VARIES, VARIES, MADV_NOHUGEPAGE}},
    {MAY_MAP, MADVISE, {VARIES, VARIES, MADV_WIPEONFORK}},
    {MAY_MAP, PRLIMIT, {0, RLIMIT_AS, 0, VARIES}},
    {MAY_MAP, PRLIMIT, {0, RLIMIT_DATA, 0, VARIES}},
    {MAY_CONNECT, PRLIMIT, {0, RLIMIT_FSIZE, 0, VARIES}},
    {MAY_CONNECT, SOCKET, {AF_UNIX, SOCKET_TYPE}},
    {MAY_CONNECT, CONNECT, {VARIES, VARIES, VARIES}},
    {MAY_CONNECT, GETSOCKOPT, {VARIES, SOL_SOCKET, SO_PEERCRED, VARIES, VARIES}},
    {MAY_CONNECT, SENDMSG, {VARIES, VARIES, MSG_NOSIGNAL}},
    {MAY_CONNECT, GETEUID},
    {MAY_CONNECT, GETPPID},
    {MAY_CONNECT, GETTID},
    {MAY_CONNECT, PRCTL, {PR_GET_NAME, VARIES}},
    {MAY_CONNECT, PRCTL, {PR_GET_TSC, VARIES}},
    {MAY_CONNECT, PRCTL, {PR_GET_TID_ADDRESS, VARIES}},
    {MAY_CONNECT, MEMFD_CREATE, {VARIES, MFD_CLOEXEC | MFD_ALLOW_SEALING}},
    {MAY_CONNECT, FTRUNCATE, {VARIES, VARIES}},
    {MAY_CONNECT, FCNTL, {VARIES, F_ADD_SEALS, RING_SEALS}},
    {MAY_CONNECT, MMAP, {0, VARIES, PROT_READ | PROT_WRITE, MAP_SHARED, VARIES}},
    {MAY_CONNECT, MADVISE, {VARIES, VARIES, MADV_DONTFORK}},
    {MAY_CONNECT, MADVISE, {VARIES, VARIES, MADV_DONTDUMP}},
    {MAY_COPY, GETTID},
    {MAY_COPY, SIGALTSTACK, {0, VARIES}},
    {MAY_COPY, PROCESS_VM_WRITEV, {VARIES, VARIES, 1, VARIES, 1}},
    {MAY_SLEEP, PPOLL, {0, 0, VARIES}},
    {MAY_UNLOCK, MUNLOCK, {VARIES, VARIES}},
    {MAY_READ_CLOCK, CLOCK_GETTIME, {CLOCK_MONOTONIC, VARIES}},
};

// These are the kernel's struct sock_filter and struct sock_fprog.
struct filter_instruction {
  unsigned short code;
  unsigned char if_true, if_false;
  unsigned constant;
};

struct filter {
  unsigned short length;
  const struct filter_instruction *instructions;
};

// The fields of a classic BPF opcode.
enum { BPF_LD, BPF_LDX, BPF_ST, BPF_STX, BPF_ALU, BPF_JMP, BPF_RET, BPF_MISC, BPF_CLASS_MASK = 7 };
enum { BPF_IMM = 0, BPF_ABS = 0x20, BPF_MEM = 0x60, BPF_MODE_MASK = 0xe0 };
enum { BPF_X = 8, BPF_A = 0x10, BPF_TXA = 0x80 };
enum { BPF_ADD, BPF_SUB, BPF_MUL, BPF_DIV, BPF_OR, BPF_AND, BPF_LSH, BPF_RSH, BPF_NEG };
enum { BPF_JA, BPF_JEQ, BPF_JGT, BPF_JGE };

static unsigned compute_arithmetic(int operation, unsigned a, unsigned operand) {
  switch (operation) {
    case BPF_ADD:
      return a + operand;
    case BPF_SUB:
      return a - operand;
    case BPF_MUL:
      return a * operand;
    case BPF_DIV:
      return a / operand;
    case BPF_OR:
      return a | operand;
    case BPF_AND:
      return a & operand;
    case BPF_LSH:
      return a << (operand & 31);
    case BPF_RSH:
      return a >> (operand & 31);
    case BPF_NEG:
      return -a;
    default:
      return a ^ operand;
  }
}

static unsigned compute_jump(struct filter_instruction in, unsigned a, unsigned operand) {
  int operation = in.code >> 4;
  if (operation == BPF_JA) return in.constant;
  bool taken = operation == BPF_JEQ   ? a == operand
               : operation == BPF_JGT ? a > operand
               : operation == BPF_JGE ? a >= operand
                                      : (a & operand) != 0;
  return taken ? in.if_true : in.if_false;
}

// Returns the action of a filter that the kernel has validated. `data` is a struct seccomp_data.
static unsigned run_filter(const struct filter *filter, const word data[8]) {
  unsigned a = 0, x = 0, memory[16];
  for (word index = 0; index < filter->length; index++) {
    struct filter_instruction in = filter->instructions[index];
    unsigned k = in.constant, operand = in.code & BPF_X ? x : k, mode = in.code & BPF_MODE_MASK;
    switch (in.code & BPF_CLASS_MASK) {
      case BPF_LD:
      case BPF_LDX:
        *((in.code & BPF_CLASS_MASK) == BPF_LD ? &a : &x) = mode == BPF_IMM ? k
                                                            : mode == BPF_ABS
                                                                ? data[k / 8 % 8] >> k % 8 * 8
                                                            : mode == BPF_MEM ? memory[k % 16]
                                                                              : 8 * sizeof(word);
        break;
      case BPF_ST:
        memory[k % 16] = a;
        break;
      case BPF_STX:
        memory[k % 16] = x;
        break;
      case BPF_ALU:
        if (in.code >> 4 == BPF_DIV && !operand) return 0;
        a = compute_arithmetic(in.code >> 4, a, operand);
        break;
      case BPF_JMP:
        index += compute_jump(in, a, operand);
        break;
      case BPF_RET:
        return in.code & BPF_A ? a : k;
      case BPF_MISC:
        a = x = in.code & BPF_TXA ? x : a;
    }
  }
  return 0;
}

// Returns the permissions of which the filter does not allow every call.
static __attribute__((noinline)) word find_denied_permissions(const struct filter *filter) {
  enum { SECCOMP_RET_LOG = 0x7ffc, SECCOMP_RET_ALLOW = 0x7fff };
  word denied = 0;
  for (word i = 0; i < sizeof allocprof_system_calls / sizeof *allocprof_system_calls; i++) {
    const struct system_call *call = &allocprof_system_calls[i];
    word data[8];
    data[0] = (word)AUDIT_ARCH << 32 | call->number, data[1] = (word)find_denied_permissions;
    copy_words(data + 2, call->args, 6);
    unsigned action = run_filter(filter, data) >> 16;
    if (action != SECCOMP_RET_ALLOW && action != SECCOMP_RET_LOG) denied |= call->permission;
  }
  return denied;
}
