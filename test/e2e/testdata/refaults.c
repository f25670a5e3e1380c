// refaults MODE: takes faults that add no resident page, or that copy one, and prints
// "resident SITE KIND BYTES" for what each site must be charged with.
//   local  the faults that any host allows
//   copy   copy-on-write faults while a child keeps the old pages
//   guest  soft-dirty tracking and swap-in
//   numa   NUMA hinting faults, on a host whose CPUs 0 and 1 are in different nodes
//   plugin FILE  first touches on CPU 1, in a copy of this program that was built as a library
#include "expect.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { SIZE = 8 * MIB, PAGE = 4096, HUGE_PAGE = 2 * MIB };

static void require(long condition, const char *operation) {
  if (!condition) perror(operation), abort();
}

static void print_expected(const char *site, const char *kind, long bytes) {
  dprintf(STDOUT_FILENO, "resident %s %s %ld\n", site, kind, bytes);
}

static char *map_region(int flags, int advice) {
  char *region = mmap(0, SIZE + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
  require(region != MAP_FAILED, "mmap");
  region += -(long)region & (HUGE_PAGE - 1);
  madvise(region, SIZE, advice);
  return region;
}

// The pages stay zero, so their contents cannot tell an old page from a new one.
static inline __attribute__((always_inline)) char *write_pages(char *region) {
  for (long offset = 0; offset < SIZE; offset += PAGE) ((volatile char *)region)[offset] = 0;
  return region;
}

static inline __attribute__((always_inline)) void read_pages(volatile char *region) {
  for (long offset = 0; offset < SIZE; offset += PAGE) region[offset];
}

enum { OLD_SMALL, OLD_HUGE, OLD_SPLIT, OLD_SHARED, SAMPLED, REGION_COUNT };
static char *regions[REGION_COUNT];

static long count_faults(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

// Defines a site that writes to every region, and aborts unless that faulted.
#define DEFINE_REWRITE(site)                                        \
  NAMED void site(void) {                                           \
    long fault_count = count_faults();                              \
    for (int i = 0; i < REGION_COUNT; i++) write_pages(regions[i]); \
    require(count_faults() - fault_count >= SIZE / PAGE, #site);    \
    print_expected(#site, "anon", 0);                               \
  }
DEFINE_REWRITE(write_after_child_exit)
DEFINE_REWRITE(write_after_userfaultfd)
DEFINE_REWRITE(write_after_soft_dirty)
DEFINE_REWRITE(write_after_swap_out)

NAMED char *write_first(void) { return use(write_pages(map_region(MAP_PRIVATE, MADV_NOHUGEPAGE))); }
NAMED void read_zero_pages(char *region) { read_pages(region); }
NAMED void replace_zero_pages(char *region) { write_pages(region); }
NAMED void lock_old_pages(char *region) { require(!mlock(region, SIZE / 2), "mlock"); }
NAMED void populate_new_half(char *region) {
  require(!madvise(region, SIZE, MADV_POPULATE_WRITE), "MADV_POPULATE_WRITE");
}
NAMED void copy_old_pages(void) { write_pages(regions[OLD_SMALL]); }
NAMED void copy_sampled_pages(void) { write_pages(regions[SAMPLED]); }
NAMED void read_old_pages(void) {
  for (int i = 0; i < REGION_COUNT; i++) read_pages(regions[i]);
}

static void protect_from_writes(char *region) {
  enum { FEATURE_WP_ASYNC = 1 << 15 };  // from Linux 6.7: the kernel resolves each fault itself
  int fd = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
  struct uffdio_range range = {(long)region, SIZE};
  int is_async = !ioctl(fd, UFFDIO_API, &(struct uffdio_api){UFFD_API, FEATURE_WP_ASYNC});
  require(is_async || !ioctl(fd, UFFDIO_API, &(struct uffdio_api){UFFD_API}), "UFFDIO_API");
  require(!ioctl(fd, UFFDIO_REGISTER, &(struct uffdio_register){range, UFFDIO_REGISTER_MODE_WP}),
          "UFFDIO_REGISTER");
  require(!ioctl(fd, UFFDIO_WRITEPROTECT,
                 &(struct uffdio_writeprotect){range, UFFDIO_WRITEPROTECT_MODE_WP}),
          "UFFDIO_WRITEPROTECT");
  if (!is_async) close(fd);  // which on those kernels leaves the pages read-only
}

static void run_local(char *half_written) {
  if (!fork()) _exit(0);
  wait(0);
  write_after_child_exit();
  char *small = map_region(MAP_PRIVATE, MADV_NOHUGEPAGE);
  read_zero_pages(small);
  read_zero_pages(map_region(MAP_PRIVATE, MADV_HUGEPAGE));
  replace_zero_pages(small);
  lock_old_pages(regions[OLD_SMALL]);
  populate_new_half(half_written);
  // A fork must not make the zero pages look like pages that a child shares.
  if (!fork()) _exit(0);
  wait(0);
  print_expected("read_zero_pages", "anon", 0);
  print_expected("replace_zero_pages", "anon", SIZE);
  print_expected("lock_old_pages", "anon", 0);
  print_expected("populate_new_half", "anon", SIZE / 2);
  print_expected("write_first", "anon", SIZE);
}

static void run_copy(void) {
  if (!fork()) prctl(PR_SET_PDEATHSIG, SIGKILL), pause(), _exit(0);
  copy_old_pages();
  copy_sampled_pages();
  print_expected("copy_old_pages", "anon", SIZE);
  print_expected("copy_sampled_pages", "anon", SIZE);
}

static void run_guest(void) {
#ifdef __x86_64__  // arm64 has no soft-dirty bit, nor userfaultfd write protection before 6.10
  require(write(open("/proc/self/clear_refs", O_WRONLY), "4", 1) == 1, "clear_refs");
  write_after_soft_dirty();
  protect_from_writes(regions[OLD_SMALL]);
  protect_from_writes(regions[SAMPLED]);
  write_after_userfaultfd();
#else
  use(protect_from_writes);
#endif
  // When it splits a huge page, the kernel may free the zero-filled parts instead of swapping them.
  memset(regions[OLD_HUGE], 1, SIZE);
  require(!madvise(regions[OLD_SMALL], SIZE, MADV_PAGEOUT), "MADV_PAGEOUT");
  require(!madvise(regions[OLD_HUGE], SIZE, MADV_PAGEOUT), "MADV_PAGEOUT");
  write_after_swap_out();
  print_expected("write_first", "anon", SIZE);
}

static void pin_to_cpu(int cpu) {
  cpu_set_t cpus = {};
  CPU_SET(cpu, &cpus);
  require(!sched_setaffinity(0, sizeof cpus, &cpus), "sched_setaffinity");
}

NAMED void allocate_block(void) { free(use(malloc(64 << 10))); }

// Leaves the outer frames and the regions on the first node, and uses the regions from the second.
NAMED void recurse_and_migrate(int depth) {
  char frame[2 * PAGE];
  use(memset(frame, 1, sizeof frame));
  if (depth) {
    recurse_and_migrate(depth - 1);
  } else {
    pin_to_cpu(1);
    for (long fault_count = count_faults(); count_faults() - fault_count < 2 * SIZE / PAGE;)
      read_old_pages();
    for (int i = 0; i < 20; i++) allocate_block();
  }
  use(frame);
}

static void run_numa(void) {
  recurse_and_migrate(4);
  print_expected("read_old_pages", "anon", 0);
  print_expected("write_first", "anon", SIZE);
}

NAMED void write_in_plugin(void) { use(write_pages(map_region(MAP_PRIVATE, MADV_NOHUGEPAGE))); }

static void run_plugin(const char *path) {
  pin_to_cpu(1);
  void (*function)(void) = dlsym(dlopen(path, RTLD_NOW), "write_in_plugin");
  function();
  print_expected("write_in_plugin", "anon", SIZE);
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "numa")) pin_to_cpu(0);
  regions[OLD_SMALL] = write_pages(map_region(MAP_PRIVATE, MADV_NOHUGEPAGE));
  regions[OLD_HUGE] = write_pages(map_region(MAP_PRIVATE, MADV_HUGEPAGE));
  regions[OLD_SPLIT] = write_pages(map_region(MAP_PRIVATE, MADV_HUGEPAGE));
  // Changing one page's protection leaves each huge page mapped by small entries.
  for (long offset = 0; offset < SIZE; offset += HUGE_PAGE) {
    mprotect(regions[OLD_SPLIT] + offset, PAGE, PROT_READ);
    mprotect(regions[OLD_SPLIT] + offset, PAGE, PROT_READ | PROT_WRITE);
  }
  regions[OLD_SHARED] = write_pages(map_region(MAP_SHARED, MADV_NOHUGEPAGE));
  char *half_written = memset(map_region(MAP_PRIVATE, MADV_NOHUGEPAGE), 1, SIZE / 2);
  stop_at("ready");
  regions[SAMPLED] = write_first();
  if (!strcmp(argv[1], "local")) run_local(half_written);
  if (!strcmp(argv[1], "copy")) run_copy();
  if (!strcmp(argv[1], "guest")) run_guest();
  if (!strcmp(argv[1], "numa")) run_numa();
  if (!strcmp(argv[1], "plugin")) run_plugin(argv[2]);
  stop_at("done");
}
