// One thread blocks in each kind of timed call, with the timeout in milliseconds of argv[1]. Each
// prints its name, its elapsed milliseconds, and "ok" if the result, the argument registers and the
// timeout in memory are as expected. With argv[2], a seccomp filter kills on restart_syscall.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/mman.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct wait {
  const char *name;
  long expected, number, args[6];
  pthread_t thread;
};

static long timeout_ms;
static struct timespec timeout;

static long get_milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Makes the call, and stores in args what the argument registers hold after it.
static long make_call(long number, long args[6]) {
#ifdef __x86_64__
  register long a0 asm("rdi") = args[0], a1 asm("rsi") = args[1], a2 asm("rdx") = args[2];
  register long a3 asm("r10") = args[3], a4 asm("r8") = args[4], a5 asm("r9") = args[5];
  long result = number;
  asm volatile("syscall"
               : "+a"(result), "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+r"(a4), "+r"(a5)
               :
               : "rcx", "r11", "memory");
  args[0] = a0;
#else
  register long result asm("x0") = args[0], a1 asm("x1") = args[1], a2 asm("x2") = args[2];
  register long a3 asm("x3") = args[3], a4 asm("x4") = args[4], a5 asm("x5") = args[5];
  register long x8 asm("x8") = number;
  asm volatile("svc 0"
               : "+r"(result), "+r"(x8), "+r"(a1), "+r"(a2), "+r"(a3), "+r"(a4), "+r"(a5)
               :
               : "memory");
  if (x8 != number && x8 != SYS_restart_syscall) abort();  // which the kernel substitutes
#endif
  args[1] = a1, args[2] = a2, args[3] = a3, args[4] = a4, args[5] = a5;
  return result;
}

static void *run_wait(void *argument) {
  struct wait *wait = argument;
  long args[6];
  memcpy(args, wait->args, sizeof args);
  long start = get_milliseconds();
  long result = make_call(wait->number, args);
  long elapsed = get_milliseconds() - start;
  int intact = !memcmp(args, wait->args, sizeof args) &&
               timeout.tv_sec * 1000 + timeout.tv_nsec / 1000000 == timeout_ms;
  dprintf(1, "%s %ld %s\n", wait->name, elapsed, !intact ? "changed" : result == wait->expected ? "ok" : strerrorname_np(-result) ?: "result");
  return NULL;
}

// Returns a socket with both timeouts set, and its peer.
static int open_socket(int *peer) {
  int ends[2];
  struct timeval limit = {timeout.tv_sec, timeout.tv_nsec / 1000};
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
  setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  *peer = ends[1];
  return ends[0];
}

// Returns a ring with one request queued, which never completes.
static int open_ring(void) {
  struct io_uring_params params = {0};
  int ring = syscall(SYS_io_uring_setup, 1, &params);
  char *queue = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
  struct io_uring_sqe *request =
      mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
  *request = (struct io_uring_sqe){
      .opcode = IORING_OP_POLL_ADD, .fd = epoll_create1(0), .poll32_events = EPOLLIN};
  *(unsigned *)(queue + params.sq_off.tail) = 1;
  return ring;
}

static void forbid_restart_syscall(void) {
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_restart_syscall, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code})) abort();
}

int main(int argc, char **argv) {
  timeout_ms = atol(argv[1]);
  timeout = (struct timespec){timeout_ms / 1000, timeout_ms % 1000 * 1000000};
  if (argc > 2) forbid_restart_syscall();
  if (unshare(CLONE_NEWIPC)) abort();  // so that the semaphore ends with the process

  static char bytes[4096];
  static long aio, signals = 1 << (SIGUSR2 - 1);
  static int futex;
  static struct sembuf decrement = {0, -1, 0};
  struct io_uring_getevents_arg ring_arg = {.ts = (long)&timeout};
  int peer, empty = open_socket(&peer), full = open_socket(&peer), fed = open_socket(&peer);
  // The data for this socket comes after the stops, however long they take.
  setsockopt(fed, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){600}, sizeof(struct timeval));
  while (send(full, bytes, sizeof bytes, MSG_DONTWAIT) > 0);
  syscall(SYS_io_setup, 1, &aio);
  long buffer = (long)bytes, limit = (long)&timeout,
       flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG;
  struct timespec countdowns[] = {timeout, timeout};
  struct wait waits[] = {
#ifdef __x86_64__
      {"epoll_wait", 0, SYS_epoll_wait, {epoll_create1(0), buffer, 1, timeout_ms, 5, 6}},
      {"select",
       0,
       SYS_select,
       {0, 0, 0, 0, (long)&(struct timeval){timeout_ms / 1000, timeout_ms % 1000 * 1000}}},
      {"poll", 0, SYS_poll, {0, 0, timeout_ms}},
#endif
      {"epoll_pwait",
       0,
       SYS_epoll_pwait,
       {epoll_create1(0), buffer, 1, timeout_ms, (long)&signals, 8}},
      {"epoll_pwait2", 0, SYS_epoll_pwait2, {epoll_create1(0), buffer, 1, limit}},
      {"sigtimedwait", -EAGAIN, SYS_rt_sigtimedwait, {(long)&signals, 0, limit, 8}},
      {"semtimedop",
       -EAGAIN,
       SYS_semtimedop,
       {semget(IPC_PRIVATE, 1, 0600), (long)&decrement, 1, limit}},
      {"io_getevents", 0, SYS_io_getevents, {aio, 1, 1, buffer, limit}},
      {"io_pgetevents", 0, SYS_io_pgetevents, {aio, 1, 1, buffer, limit}},
      {"io_uring_wait",
       -ETIME,
       SYS_io_uring_enter,
       {open_ring(), 0, 1, flags, (long)&ring_arg, sizeof ring_arg}},
      {"io_uring_submit",
       1,
       SYS_io_uring_enter,
       {open_ring(), 1, 1, flags, (long)&ring_arg, sizeof ring_arg}},
      {"recv", -EAGAIN, SYS_recvfrom, {empty, buffer, 1}},
      {"write", -EAGAIN, SYS_write, {full, buffer, sizeof bytes}},
      {"read_with_data", 3, SYS_read, {fed, buffer, 9, 4, 5, 6}},
      {"ppoll", 0, SYS_ppoll, {0, 0, (long)&countdowns[0]}},
      {"pselect6", 0, SYS_pselect6, {0, 0, 0, 0, (long)&countdowns[1]}},
      {"nanosleep", 0, SYS_nanosleep, {limit}},
      {"clock_nanosleep", 0, SYS_clock_nanosleep, {CLOCK_MONOTONIC, 0, limit}},
      {"futex", -ETIMEDOUT, SYS_futex, {(long)&futex, FUTEX_WAIT_PRIVATE, 0, limit}},
  };
  int count = sizeof waits / sizeof *waits;
  for (int i = 0; i < count; i++) pthread_create(&waits[i].thread, NULL, run_wait, &waits[i]);
  dprintf(1, "ready\n");
  if (read(0, bytes, 1) != 1 || write(peer, "abc", 3) != 3) abort();
  for (int i = 0; i < count; i++) pthread_join(waits[i].thread, NULL);
  dprintf(1, "done\n");
}
