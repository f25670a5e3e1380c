// Makes the change that argv[1] names, and then allocates 10 blocks of 700000 bytes and frees 6.
#include "filters.h"
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <ucontext.h>

enum { SIZE = 700000, PAGE = 64 << 10, MIB = 1 << 20 };

static __attribute__((noipa)) void *allocate_blocks(void *unused) {
  for (int i = 0; i < 10; i++) {
    void *block = use(malloc(SIZE));
    REQUIRE(block);
    if (i < 6) free(block);
  }
  return NULL;
}

// It allows only what malloc and the test's dialogue need.
static void install_raw_filter(void) {
  struct sock_filter rules[] = {
      LOAD_NUMBER,      ALLOW(read),       ALLOW(write),
      ALLOW(brk),       ALLOW(mmap),       ALLOW(munmap),
      ALLOW(getrandom), ALLOW(exit_group), RETURN(SECCOMP_RET_KILL_PROCESS)};
  REQUIRE(!call_kernel(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0));
  REQUIRE(!call_kernel(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, (long)FILTER(rules)));
}

static void allocate_in_sandboxed_child(void) {
  pid_t child = fork();
  if (child == 0) install_raw_filter(), allocate_blocks(NULL), exit(0);
  int status;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  dprintf(1, "%d\n", child);
}

static void allocate_in_sandboxed_fiber(void) {
  static char stack[PAGE];
  static ucontext_t caller, fiber;
  struct sock_filter rules[] = {LOAD_NUMBER, RETURN_FOR(gettid, SECCOMP_RET_KILL_PROCESS),
                                RETURN(SECCOMP_RET_ALLOW)};
  REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  REQUIRE(!call_kernel(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, (long)FILTER(rules)));
  getcontext(&fiber);
  fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack}, fiber.uc_link = &caller;
  makecontext(&fiber, (void (*)(void))allocate_blocks, 0);
  swapcontext(&caller, &fiber);
}

// An injection needs mapped stack below the stack pointer.
static __attribute__((noipa)) void grow_stack(void) {
  char buffer[PAGE];
  memset(use(buffer), 0, sizeof buffer), use(buffer);
}

// `way` says how a page of the caller's frame becomes unreadable.
static __attribute__((noipa)) void *allocate_below_guard(void *way) {
  char buffer[2 * PAGE];
  char *guard = (char *)((long)(buffer + PAGE - 1) & -PAGE);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (!strcmp(way, "munmap")) {
    REQUIRE(!munmap(guard, getpagesize()));
  } else if (!strcmp(way, "mmap")) {
    REQUIRE(mmap(guard, PAGE, PROT_NONE, flags, -1, 0) == guard);
  } else {
    REQUIRE(!mprotect(guard, PAGE, PROT_NONE));
  }
  if (!strcmp(way, "early")) grow_stack(), pause_at("ready");
  allocate_blocks(NULL);
  REQUIRE(mmap(guard, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == guard);
  return use(NULL);
}

static void run_in_thread(void *(*function)(void *), void *argument) {
  pthread_t thread;
  REQUIRE(!pthread_create(&thread, NULL, function, argument) && !pthread_join(thread, NULL));
}

static void *protect_large_range(void *start) {
  REQUIRE(!mprotect(start, 2 * MIB, PROT_NONE));
  return NULL;
}

// Another thread protects 2 MiB of the caller's frame, before the attach if `is_early` is not null.
static __attribute__((noipa)) void *allocate_below_large_guard(void *is_early) {
  char buffer[2 * MIB + PAGE];
  char *guard = (char *)((long)(buffer + PAGE - 1) & -PAGE);
  run_in_thread(protect_large_range, guard);
  if (is_early) pause_at("ready");
  allocate_blocks(NULL);
  REQUIRE(!mprotect(guard, 2 * MIB, PROT_READ | PROT_WRITE));
  return use(NULL);
}

static void *remap_for_ever(void *address) {
  for (;;) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    REQUIRE(mmap(address, PAGE, PROT_READ, flags, -1, 0) == address && !munmap(address, PAGE));
  }
}

// The test's recipe reads the page that another thread keeps unmapping.
static void allocate_beside_remapping(void) {
  pthread_t thread;
  REQUIRE(!pthread_create(&thread, NULL, remap_for_ever, (void *)0x10000000));
  for (int i = 0; i < 5000; i++) free(use(malloc(SIZE + 2)));
}

static void *allocate_and_pause(void *unused) {
  allocate_blocks(NULL);
  pause_at("allocated");
  return NULL;
}

static void *allocate_when_named(void *barrier) {
  pthread_barrier_wait(barrier);
  return allocate_blocks(NULL);
}

// One thread is named by another and exits at once. The next inherits its name.
static void allocate_in_named_threads(void) {
  pthread_t thread;
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, NULL, 2);
  REQUIRE(!pthread_create(&thread, NULL, allocate_when_named, &barrier));
  REQUIRE(!pthread_setname_np(thread, "direct"));
  pthread_barrier_wait(&barrier);
  pthread_join(thread, NULL);
  prctl(PR_SET_NAME, "parent");
  run_in_thread(allocate_and_pause, NULL);
}

// Drops CAP_IPC_LOCK too.
static void limit_locked_memory(void) {
  REQUIRE(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}) && !setuid(65534));
}

int main(int argc, char **argv) {
  const char *hazard = argv[1];
  if (!strcmp(hazard, "guard-early")) return allocate_below_guard("early"), pause_at("done"), 0;
  if (!strcmp(hazard, "guard-large-early")) {
    run_in_thread(allocate_below_large_guard, "early");
    pause_at("done");
    return 0;
  }
  if (!strcmp(hazard, "lock-future")) limit_locked_memory(), REQUIRE(!mlockall(MCL_FUTURE));
  if (!strcmp(hazard, "tsc-early")) prctl(PR_SET_TSC, PR_TSC_SIGSEGV);  // fails on arm64
  pause_at("ready");
  if (strcmp(hazard, "tsc-early")) free(use(malloc(SIZE + 1)));  // it has a ring from here on
  if (!strcmp(hazard, "raw-filter")) install_raw_filter();
  if (!strcmp(hazard, "remap")) allocate_beside_remapping();
  if (!strcmp(hazard, "names")) allocate_in_named_threads();
  if (!strcmp(hazard, "tsc")) prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
  if (!strcmp(hazard, "lock")) limit_locked_memory(), REQUIRE(!mlockall(MCL_CURRENT | MCL_FUTURE));
  if (!strcmp(hazard, "address-limit")) {
    REQUIRE(!setrlimit(RLIMIT_AS, &(struct rlimit){16 * MIB, 16 * MIB}));
  }
  if (!strcmp(hazard, "raw-filter-in-child")) {
    allocate_in_sandboxed_child();
  } else if (!strcmp(hazard, "raw-filter-in-fiber")) {
    allocate_in_sandboxed_fiber();
  } else if (!strcmp(hazard, "guard-in-thread")) {
    run_in_thread(allocate_below_guard, "mprotect");
  } else if (!strcmp(hazard, "guard-large")) {
    run_in_thread(allocate_below_large_guard, NULL);
  } else if (!strncmp(hazard, "guard-", 6)) {
    allocate_below_guard((char *)hazard + 6);
  } else {
    allocate_blocks(NULL);
  }
  pause_at("done");
}
