// A malloc that no table knows, to link beside many.c. It takes memory from a pool, or with WRAP
// from glibc. With BESIDE_GLIBC, glibc's heap is in use too.
#include "common.h"

#include <sys/mman.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);

#ifdef WRAP
static void *take(size_t size) { return __libc_malloc(size); }
#else
static void *take(size_t size) {
  static char *pool;
  if (!pool)
    pool = mmap(NULL, 64 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *block = pool;
  pool += (size + 15) & ~15UL;
  return block;
}
#endif

#ifdef BESIDE_GLIBC
static __attribute__((constructor)) void lose_a_block(void) { opaque(__libc_calloc(1, 1000)); }
#endif

void *malloc(size_t size) { return take(size); }
void *calloc(size_t count, size_t size) { return memset(take(count * size), 0, count * size); }
void free(void *block) {}
