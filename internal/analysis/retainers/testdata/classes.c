// Blocks of every size class, from each allocator that is named as an argument, with free ones in
// every kind of cache. After "ready" it prints what each root must retain, as holders.c does.
#include "common.h"
#include <dlfcn.h>
#include <sys/prctl.h>

#pragma weak mallocx
#pragma weak dallocx
#pragma weak sallocx
#pragma weak mallctl
void *mallocx(size_t, int);
void dallocx(void *, int);
size_t sallocx(void *, int);
int mallctl(const char *, void *, size_t *, void *, size_t);

// Odd sizes go through a cache that belongs to no thread.
static unsigned explicit_cache;
static void *je_get(size_t size) { return mallocx(size, size % 2 ? (explicit_cache + 2) << 8 : 0); }
static void je_put(void *p) { dallocx(p, (uintptr_t)p % 3 ? 0 : (explicit_cache + 2) << 8); }
static size_t je_size(void *p) { return sallocx(p, 0); }

static struct allocator {
  void *(*get)(size_t);
  void (*put)(void *);
  size_t (*size)(void *);
} chosen[4];
static int count;

enum { THREADS = 4, SLOTS = 6000 };
void *g_kept[THREADS][SLOTS];
static size_t lost_objects, lost_bytes;
static pthread_barrier_t step;
static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static const struct allocator *of(int slot) { return &chosen[slot / 7 % count]; }

// Clears what free lists left in the block, and leaves a large one untouched.
static NOINLINE void *get(int slot, size_t size) {
  void *block = of(slot)->get(size);
  size_t usable = of(slot)->size(block);
  return memset(block, 0, usable < 64 * KIB ? usable : 64);
}

static NOINLINE void fill(void **row) {
  pthread_mutex_lock(&one_at_a_time);
  unsigned seed = (row - g_kept[0]) / SLOTS;
  for (int i = 0; i < SLOTS; i++) {
    size_t most = i % 1000 == 3  ? 40 * MIB
                  : i % 100 == 3 ? 300 * KIB
                  : i % 20 == 3  ? 16 * KIB
                                 : 200;
    row[i] = get(i, 1 + rand_r(&seed) % most);
  }
  pthread_mutex_unlock(&one_at_a_time);
}

static NOINLINE void drop(void **row, int first, int end, int every) {
  pthread_mutex_lock(&one_at_a_time);
  for (int i = first; i < end; i += every) {
    if (row[i]) of(i)->put(row[i]);
    row[i] = NULL;
  }
  pthread_mutex_unlock(&one_at_a_time);
}

// Each thread frees blocks of its own and of the next. The last one ends.
static void *work(void *number) {
  size_t n = (size_t)number;
  fill(g_kept[n]);
  pthread_barrier_wait(&step);
  drop(g_kept[(n + 1) % THREADS], 0, SLOTS, 5);
  pthread_barrier_wait(&step);
  drop(g_kept[n], 1000, 3000, 1);
  drop(g_kept[n], 3000, SLOTS, 3);
  forget();
  pthread_barrier_wait(&step);
  while (n > 0 && n < THREADS - 1) pause();
  return NULL;
}

static NOINLINE void lose(void) {
  for (int i = 0; i < SLOTS; i += 37) {
    if (!g_kept[0][i]) continue;
    lost_objects++, lost_bytes += of(i)->size(g_kept[0][i]);
    g_kept[0][i] = NULL;
  }
}

static NOINLINE void tell(void) {
  size_t objects = 0, bytes = 0;
  for (int n = 0; n < THREADS; n++) {
    for (int i = 0; i < SLOTS; i++) {
      if (g_kept[n][i]) objects++, bytes += of(i)->size(g_kept[n][i]);
    }
  }
  dprintf(1, "%d\n%zu %zu g_kept\n%zu %zu [unreachable]\n", getpid(), objects, bytes, lost_objects,
          lost_bytes);
}

static struct allocator look_up(const char *get, const char *put, const char *size) {
  return (struct allocator){dlsym(RTLD_DEFAULT, get), dlsym(RTLD_DEFAULT, put),
                            dlsym(RTLD_DEFAULT, size)};
}

static struct allocator choose(const char *name) {
  if (!strcmp(name, "tcmalloc")) return look_up("tc_malloc", "tc_free", "tc_malloc_size");
  if (!strcmp(name, "mimalloc")) return look_up("mi_malloc", "mi_free", "mi_usable_size");
  if (strcmp(name, "jemalloc")) return (struct allocator){malloc, free, malloc_usable_size};
  mallctl("tcache.create", &explicit_cache, &(size_t){sizeof(unsigned)}, NULL, 0);
  return (struct allocator){je_get, je_put, je_size};
}

int main(int argc, char **argv) {
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  for (int i = 1; i < argc; i++) chosen[count++] = choose(argv[i]);
  pthread_t thread;
  pthread_barrier_init(&step, NULL, THREADS);
  for (size_t n = 1; n < THREADS; n++) pthread_create(&thread, NULL, work, (void *)n);
  work(0);
  pthread_join(thread, NULL);
  lose();
  checkpoint("ready");
  tell();
  forget();
  checkpoint("told");
  checkpoint("alive");
}
