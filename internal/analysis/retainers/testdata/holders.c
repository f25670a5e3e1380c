// Every kind of root and of chunk. After "ready" it prints what each root must retain.
// The argument is a hardship: sbrk, no-brk, main-exits or fork.
#include "common.h"
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <signal.h>

enum { LIST, SHARED, INTERIOR, ALIGNED, MAPPED, KEPT, HEAPS, TLS, STACK, ANONYMOUS, LOST, ROOTS };
static const char *const names[ROOTS] = {"g_list",           "[shared by g_pair and g_pair2]",
                                         "g_interior",       "g_aligned",
                                         "g_mapped",         "g_kept",
                                         "g_heaps",          "[TLS of thread",
                                         "[stack of thread", "[anonymous memory]",
                                         "[unreachable]"};
static size_t objects[ROOTS], bytes[ROOTS];

void *g_list, *g_pair, *g_pair2, *g_interior, *g_aligned[8], *g_mapped[8], *g_kept[4000], *g_heaps;
void *g_reused[3];
__thread void *t_local;
static pthread_barrier_t built;

static void *count(int root, void *block) {
  size_t size = malloc_usable_size(block);
  __sync_fetch_and_add(&objects[root], 1);
  __sync_fetch_and_add(&bytes[root], size);
  return size < 64 * KIB ? memset(block, 0, size) : memset(block, 0, 64);
}

static NOINLINE void *chain(int root, int length, size_t size, void *rest) {
  for (int i = 0; i < length; i++) {
    void **node = count(root, malloc(size));
    *node = rest;
    rest = node;
  }
  return rest;
}

// Leaves chunks in tcaches, fastbins and ordinary bins, between live ones.
static NOINLINE void fragment(void **kept) {
  for (int i = 0; i < 2000; i++) kept[i] = malloc(1 + i / 2 % 50 * (i < 1000 ? 61 : 3));
  for (int i = 0; i < 2000; i += 2) {
    count(KEPT, kept[i + 1]);
    free(kept[i]);
    kept[i] = NULL;
  }
}

// A block from a bin still has the bin's links, which point into the lost block before it.
static NOINLINE void reuse_after_lost_block(void) {
  chain(LOST, 1, 2000, NULL);
  void *freed = malloc(3000);
  g_reused[0] = malloc(2000);
  free(freed);
  g_reused[1] = malloc(5000);
  g_reused[2] = malloc(3000);
}

static NOINLINE void build(const char *hardship) {
  reuse_after_lost_block();
  g_list = chain(LIST, 1000, 40, NULL);
  for (int i = 0; i < 3; i++) {
    if (!strcmp(hardship, "sbrk")) memset(sbrk(1000 + 4096 * i), 0x21, 1000);
    if (!strcmp(hardship, "no-brk") && i == 1) {
      mmap(sbrk(0), 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
    g_list = chain(LIST, 30000, 40, g_list);
  }
  g_pair = g_pair2 = chain(SHARED, 2, 5000, NULL);
  g_interior = (char *)chain(INTERIOR, 1, 3000, NULL) + 2001;
  for (int i = 0; i < 8; i++) g_mapped[i] = count(MAPPED, malloc(i ? MIB + i : 1024 * MIB));
  for (int i = 0; i < 6; i++)
    g_aligned[i] = count(ALIGNED, memalign(32UL << 3 * i, i % 2 ? 100 : MIB));
  g_aligned[6] = count(ALIGNED, realloc(memalign(64 * KIB, MIB), 9 * MIB));
  g_aligned[7] = count(ALIGNED, memalign(2 * MIB, MIB));
  void **page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  page[100] = chain(ANONYMOUS, 3, 700, NULL);

  void **cycle = chain(LOST, 1, 2 * MIB, NULL);
  *cycle = chain(LOST, 4, 200, cycle);
  chain(LOST, 10, 64, g_list);  // garbage that points at live blocks
  fragment(g_kept);
}

static NOINLINE void build_in_thread(void *volatile *local) {
  g_heaps = chain(HEAPS, 1500, 100 * KIB, NULL);
  t_local = chain(TLS, 2, 300, NULL);
  *local = chain(STACK, 5, 400, NULL);
  fragment(g_kept + 2000);
}

static void *stay(void *unused) {
  void *volatile local;
  build_in_thread(&local);
  forget();
  pthread_barrier_wait(&built);
  for (;;) pause();
  return unused;
}

static void *leak_and_end(void *unused) {
  void *volatile frame[512];
  frame[0] = chain(LOST, 3, 900, NULL);
  return frame[0] ? unused : NULL;
}

static void *report(void *unused) {
  checkpoint("ready");
  dprintf(1, "%d\n", getpid());
  for (int i = 0; i < ROOTS; i++) dprintf(1, "%zu %zu %s\n", objects[i], bytes[i], names[i]);
  checkpoint("told");
  checkpoint("alive");
  exit(0);
}

int main(int argc, char **argv) {
  const char *hardship = argc > 1 ? argv[1] : "";
  mallopt(M_MMAP_THRESHOLD, 128 * KIB);
  pthread_t staying, ending, reporting;
  pthread_barrier_init(&built, NULL, 2);
  pthread_create(&staying, NULL, stay, NULL);
  pthread_barrier_wait(&built);
  if (strcmp(hardship, "main-exits")) {
    pthread_create(&ending, NULL, leak_and_end, NULL);
    pthread_join(ending, NULL);
  }
  build(hardship);
  forget();
  if (!strcmp(hardship, "main-exits")) {
    pthread_create(&reporting, NULL, report, NULL);
    forget();
    syscall(SYS_exit, 0);
  }
  if (!strcmp(hardship, "fork")) {
    if (fork()) pause();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // The other thread is gone in the child.
    for (int root = TLS; root <= STACK; root++) {
      objects[LOST] += objects[root], bytes[LOST] += bytes[root];
      objects[root] = bytes[root] = 0;
    }
  }
  report(NULL);
}
