// The little that the hook needs from the machine. It calls no libc function once it has started,
// so it cannot change errno or re-enter the allocator.
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef unsigned long word;

// For the headers that the BPF programs share.
typedef unsigned char __u8;
typedef unsigned __u32;
typedef long __s64;
typedef word __u64;
#define INLINE static inline __attribute__((always_inline, unused))

#define IMPORT extern __attribute__((weak, visibility("default")))

enum { AT_FDCWD = -100 };

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)
#define REPLACE(variable, expected, value)                                              \
  __atomic_compare_exchange_n(&(variable), &(expected), value, false, __ATOMIC_ACQ_REL, \
                              __ATOMIC_ACQUIRE)
#define TAKE(variable) __atomic_exchange_n(&(variable), 0, __ATOMIC_ACQ_REL)
#define COUNT(variable, amount) __atomic_fetch_add(&(variable), amount, __ATOMIC_RELAXED)

struct timespec {
  long seconds, nanoseconds;
};

struct span {
  word start, size;
};

// thread_pointer is volatile, as a fiber may change threads in any call. libc's control block of a
// thread lies from there on in the direction of CONTROL_BLOCK_STEP.
#ifdef __x86_64__
#define VDSO_CLOCK "__vdso_clock_gettime"
#define CONTROL_BLOCK_STEP 8
#define AUDIT_ARCH 0xc000003e
enum { READ = 0, CLOSE = 3, MMAP = 9, MPROTECT = 10, MUNMAP = 11, MADVISE = 28, SOCKET = 41 };
enum { CONNECT = 42, SENDMSG = 46, GETSOCKOPT = 55, EXECVE = 59, FCNTL = 72 };
enum { FTRUNCATE = 77, GETEUID = 107, GETPPID = 110, SIGALTSTACK = 131, MUNLOCK = 150 };
enum { MLOCKALL = 151, PRCTL = 157, SETRLIMIT = 160, GETTID = 186, CLOCK_GETTIME = 228 };
enum { OPENAT = 257, READLINKAT = 267, PRLIMIT = 302, PROCESS_VM_WRITEV = 311, SECCOMP = 317 };
enum { MEMFD_CREATE = 319, PKEY_MPROTECT = 329, PPOLL = 271 };

static inline long system_call6(long number, word a, word b, word c, word d, word e, word f) {
  register word r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}

static inline void copy_words(void *to, const void *from, word count) {
  __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
}

static inline word thread_pointer(void) {
  word pointer;
  __asm__ volatile("mov %%fs:0, %0" : "=r"(pointer));
  return pointer;
}

static inline void relax(void) { __asm__ volatile("pause"); }
#else
#define VDSO_CLOCK "__kernel_clock_gettime"
#define CONTROL_BLOCK_STEP (-8)
#define AUDIT_ARCH 0xc00000b7
enum { FCNTL = 25, FTRUNCATE = 46, OPENAT = 56, CLOSE = 57, READ = 63, READLINKAT = 78 };
enum { CLOCK_GETTIME = 113, SIGALTSTACK = 132, SETRLIMIT = 164, PRCTL = 167, GETPPID = 173 };
enum { GETEUID = 175, GETTID = 178, SOCKET = 198, CONNECT = 203, GETSOCKOPT = 209, SENDMSG = 211 };
enum { MUNMAP = 215, EXECVE = 221, MMAP = 222, MPROTECT = 226, MUNLOCK = 229, MLOCKALL = 230 };
enum { MADVISE = 233, PRLIMIT = 261, PROCESS_VM_WRITEV = 271, SECCOMP = 277, MEMFD_CREATE = 279 };
enum { PKEY_MPROTECT = 288, PPOLL = 73 };

static inline long system_call6(long number, word a, word b, word c, word d, word e, word f) {
  register word x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
  register word x3 __asm__("x3") = d, x8 __asm__("x8") = number;
  register word x4 __asm__("x4") = e, x5 __asm__("x5") = f;
  __asm__ volatile("svc 0"
                   : "+r"(x0)
                   : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8)
                   : "memory");
  return x0;
}

static inline void copy_words(void *to, const void *from, word count) {
  typedef word any_word __attribute__((may_alias));  // records have narrower fields
  for (word i = 0; i < count; i++) ((any_word *)to)[i] = ((const any_word *)from)[i];
}

static inline word thread_pointer(void) {
  word pointer;
  __asm__ volatile("mrs %0, tpidr_el0" : "=r"(pointer));
  return pointer;
}

static inline void relax(void) { __asm__ volatile("yield"); }
#endif

static inline long system_call(long number, word a, word b, word c, word d) {
  return system_call6(number, a, b, c, d, 0, 0);
}

#define PAGE_BYTES 4096UL  // or a multiple

enum { PROT_READ = 1, PROT_WRITE = 2, PROT_EXEC = 4 };
enum { MAP_SHARED = 1, MAP_PRIVATE = 2, MAP_FIXED = 0x10, MAP_ANONYMOUS = 0x20 };
enum { MAP_NORESERVE = 0x4000, PRIVATE_MEMORY = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };
enum { MADV_DONTNEED = 4, MADV_DONTFORK = 10, MADV_NOHUGEPAGE = 15, MADV_DONTDUMP = 16 };
enum { MADV_WIPEONFORK = 18, MADV_GUARD_INSTALL = 102 };
enum { PR_SET_NAME = 15, PR_GET_NAME = 16, PR_SET_SECCOMP = 22, PR_GET_TSC = 25, PR_SET_TSC = 26 };
enum { PR_SET_NO_NEW_PRIVS = 38, PR_GET_TID_ADDRESS = 40, PR_TSC_SIGSEGV = 2 };
enum { O_CLOEXEC = 02000000, RLIMIT_FSIZE = 1, RLIMIT_DATA = 2, RLIMIT_AS = 9 };
enum { AF_UNIX = 1, SOCK_SEQPACKET = 5, SOCK_NONBLOCK = 04000, SOL_SOCKET = 1, SO_PEERCRED = 17 };
enum { SOCKET_TYPE = SOCK_SEQPACKET | SOCK_NONBLOCK | O_CLOEXEC, MSG_NOSIGNAL = 0x4000 };
enum { MFD_CLOEXEC = 1, MFD_ALLOW_SEALING = 2, F_ADD_SEALS = 1033 };
enum { F_SEAL_SEAL = 1, F_SEAL_SHRINK = 2, F_SEAL_GROW = 4 };
enum { RING_SEALS = F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW };

static inline long open_file(const char *path) {
  return system_call(OPENAT, AT_FDCWD, (word)path, O_CLOEXEC, 0);
}

// Returns 0 if it cannot be read.
static inline word soft_limit(int resource) {
  word limits[2] = {};
  system_call(PRLIMIT, 0, resource, 0, (word)limits);
  return limits[0];
}

// Returns an address, or an error below 0.
static inline long map_memory(word size) {
  return system_call6(MMAP, 0, size, PROT_READ | PROT_WRITE, PRIVATE_MEMORY, -1, 0);
}

static inline bool wipe_on_fork(word start, word size) {
  system_call(MADVISE, start, size, MADV_NOHUGEPAGE, 0);  // a kernel may have no huge pages
  return system_call(MADVISE, start, size, MADV_WIPEONFORK, 0) == 0;
}

// Reports whether mlockall(MCL_FUTURE) is in effect: the kernel refuses to discard a locked page.
static inline bool locks_new_mappings(void) {
  long page = map_memory(PAGE_BYTES);
  if (page < 0) return true;
  bool locked = system_call(MADVISE, page, PAGE_BYTES, MADV_DONTNEED, 0) != 0;
  system_call(MUNMAP, page, PAGE_BYTES, 0, 0);
  return locked;
}

// Copies the source ranges into `to` through the kernel, so that an unreadable page ends the copy
// instead of raising a signal. Returns the number of bytes copied. The sources are the local side
// of process_vm_writev, because the kernel pins every page of the remote side, which is slower.
static inline word copy_with_kernel(long thread_id, struct span to, const struct span *sources,
                                    word source_count) {
  long copied =
      system_call6(PROCESS_VM_WRITEV, thread_id, (word)sources, source_count, (word)&to, 1, 0);
  return copied > 0 ? copied : 0;
}

// The vDSO answers for the coarse one from memory, never by a system call.
enum { CLOCK_MONOTONIC = 1, CLOCK_MONOTONIC_COARSE = 6 };
