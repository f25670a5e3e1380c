// resident MODE: makes memory resident in many ways, and prints "resident SITE KIND BYTES" for what
// each site still holds.
//   none      holds 1 MiB, where the others begin with 32
//   ways      every way in and out
//   family    a child that changes half of its parent's pages, and reads what they share
//   storm     faults as fast as it can, and keeps every other page of the last round
//   turnover  a full cache that replaces its entries, until it is killed
//   drip      a mapping that grows, until it is killed
//   rewrite   forks, rewrites its old pages, and leaks half as much
//   handoff   leaves its pages to a child
//   overask   asks for terabytes to be filled, in vain
//   holes     fragments its heap
//   threads   starts threads with deep stacks
#include "expect.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/wait.h>

enum { SIZE = 32 * MIB, PAGE = 4096 };

static inline __attribute__((always_inline)) char *map(size_t size, int flags) {
  char *pages = mmap(0, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
  if (pages == MAP_FAILED) abort();
  return pages;
}

static inline __attribute__((always_inline)) char *small(size_t size, int flags) {
  char *pages = map(size, flags);
  madvise(pages, size, MADV_NOHUGEPAGE);
  return pages;
}

#define FILLED(flags) ((char *)use(memset(small(SIZE, flags), 1, SIZE)))

static void holds(const char *site, const char *kind, long bytes) {
  dprintf(STDOUT_FILENO, "resident %s %s %ld\n", site, kind, bytes);
}

NAMED char *written(void) { return FILLED(MAP_PRIVATE); }
NAMED char *shared(void) { return FILLED(MAP_SHARED); }
NAMED void populated(void) { use(map(SIZE, MAP_PRIVATE | MAP_POPULATE)); }
NAMED void locked(void) { use((void *)(long)mlock(small(4 * MIB, MAP_PRIVATE), 4 * MIB)); }
NAMED void advised(void) {
  use((void *)(long)madvise(small(SIZE, MAP_PRIVATE), SIZE, MADV_POPULATE_WRITE));
}
NAMED void huge(void) {
  char *pages = map(SIZE + 2 * MIB, MAP_PRIVATE);
  pages += -(long)pages & (2 * MIB - 1);
  madvise(pages, SIZE, MADV_HUGEPAGE);
  use(memset(pages, 1, SIZE));
}
NAMED void read_into(void) {
  char *pages = small(SIZE, MAP_PRIVATE);
  int zero = open("/dev/zero", O_RDONLY);
  for (long at = 0; at < SIZE; at += MIB) use((void *)read(zero, pages + at, MIB));
}
NAMED void moved(void) {
  char *to = small(SIZE, MAP_PRIVATE);
  use(mremap(FILLED(MAP_PRIVATE), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, to));
}
NAMED void grown(void) { use(mremap(FILLED(MAP_PRIVATE), SIZE, 4 * SIZE, MREMAP_MAYMOVE)); }
NAMED void returned(void) {
  use((void *)(long)madvise(FILLED(MAP_PRIVATE), SIZE / 2, MADV_DONTNEED));
}
NAMED void unmapped(void) { use((void *)(long)munmap(FILLED(MAP_PRIVATE), SIZE)); }
NAMED void mapped_over(void) {
  use(mmap(FILLED(MAP_PRIVATE), SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
}
NAMED void only_read(volatile char *pages) {
  for (long at = 0; at < SIZE; at += PAGE) pages[at];
}
NAMED void trimmed(void) {
  use(memset(sbrk(SIZE), 1, SIZE));
  use(sbrk(-SIZE / 2));
}
NAMED void allocated(void) {
  for (int i = 0; i < SIZE / 1024; i++) use(memset(malloc(1008), 1, 1008));
}
NAMED void in_a_terabyte(void) {
  char *reserved = small(1L << 40, MAP_PRIVATE | MAP_NORESERVE);
  for (long i = 0; i < 8; i++) use(memset(reserved + (i << 37), 1, SIZE / 8));
}
NAMED void deep(void) {
  char frame[64 << 10];
  use(memset(frame, 1, sizeof frame));
}
static pthread_barrier_t started;
static void *run_deep(void *unused) {
  deep();
  pthread_barrier_wait(&started);
  for (;;) pause();
  return unused;
}
static void start_threads(int count) {
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // older kernels give stacks huge pages
  pthread_barrier_init(&started, 0, count + 1);
  for (pthread_t thread; count--;) pthread_create(&thread, 0, run_deep, 0);
  pthread_barrier_wait(&started);
}
NAMED void changed(char *pages) { use(memset(pages, 2, SIZE / 2)); }

NAMED void not_moved(void) {
  char *pages = FILLED(MAP_PRIVATE);
  use(mremap(pages, SIZE, 1L << 46, MREMAP_MAYMOVE));
  use((void *)(long)munmap(pages + 1, SIZE));
}
NAMED void detached(void) {
  int id = shmget(IPC_PRIVATE, SIZE, 0600);
  char *pages = shmat(id, 0, 0);
  shmctl(id, IPC_RMID, 0);
  use((void *)(long)shmdt(memset(pages, 1, SIZE)));
}

static void ways(void) {
#define RUN(site, kind, bytes) site(), holds(#site, kind, bytes)
  RUN(unmapped, "anon", 0), RUN(written, "anon", SIZE), RUN(not_moved, "anon", SIZE);
  RUN(detached, "shared", 0), RUN(shared, "shared", SIZE);
  RUN(populated, "anon", SIZE), RUN(locked, "anon", 4 * MIB), RUN(advised, "anon", SIZE);
  RUN(huge, "anon", SIZE), RUN(read_into, "anon", SIZE), RUN(moved, "anon", SIZE);
  RUN(grown, "anon", SIZE), RUN(returned, "anon", SIZE / 2), RUN(mapped_over, "anon", 0);
  RUN(allocated, "heap", SIZE), RUN(trimmed, "heap", SIZE / 2), RUN(in_a_terabyte, "anon", SIZE);
  only_read(small(SIZE, MAP_PRIVATE)), holds("only_read", "anon", 0);
  start_threads(64), holds("deep", "stack", 4 * MIB);
}

static void family(void) {
  char *own = written(), *common = shared(), word;
  int done[2];
  if (pipe(done)) abort();
  if (!fork()) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    changed(own), only_read(common);
    use((void *)write(done[1], "", 1));
    for (;;) pause();
  }
  use((void *)read(done[0], &word, 1));
}

static void rewrite(char *old) {
  if (!fork()) _exit(0);
  wait(0);
  changed(old), changed(old + SIZE / 2);
  for (int i = 0; i < 16; i++) use(memset(malloc(MIB), 1, MIB));
}

static void handoff(void) {
  char *pages = written();
  if (!fork()) prctl(PR_SET_PDEATHSIG, SIGKILL), pause(), _exit(0);
  munmap(pages, SIZE);
}

NAMED void storm(void) {
  enum { AREA = 8 * SIZE };
  char *pages = small(AREA, MAP_PRIVATE);
  for (int round = 0; round < 3; round++) {
    madvise(pages, AREA, MADV_DONTNEED);
    for (long at = 0; at < AREA; at += round < 2 ? PAGE : 2 * PAGE) pages[at] = 1;
  }
  holds("storm", "anon", AREA / 2);
}

static void *cache[2000];
NAMED void cache_put(int i) { free(cache[i]), cache[i] = use(memset(malloc(50000), 1, 50000)); }
NAMED void drip(void) { use(memset(small(MIB, MAP_PRIVATE), 1, MIB)); }
NAMED void holes(void) {
  for (int i = 0; i < 2000; i++) cache_put(i), use(malloc(16));
  for (int i = 0; i < 2000; i++) free(cache[i]);
}

int main(int argc, char **argv) {
#define IS(mode) !strcmp(argv[1], mode)
  for (int i = 0; IS("turnover") && i < 2000; i++) cache_put(i);
  char *old = use(IS("none") ? memset(malloc(MIB), 1, MIB) : FILLED(MAP_PRIVATE));
  stop_at("ready");
  if (IS("ways")) ways();
  if (IS("family")) family();
  if (IS("rewrite")) rewrite(old);
  if (IS("handoff")) handoff();
  if (IS("overask")) madvise(0, 1UL << 46, MADV_POPULATE_READ), written();
  if (IS("storm")) storm();
  if (IS("holes")) holes();
  if (IS("threads")) start_threads(256);
  for (int i = 0; IS("turnover"); i++) cache_put(i % 2000), usleep(4000);
  while (IS("drip")) drip(), usleep(argc > 2 ? atoi(argv[2]) : 100000);
  stop_at("done");
}
