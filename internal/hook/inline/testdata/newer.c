// Has the functions of newer tcmalloc and mimalloc than Debian's. Each takes its block from one
// arena, so that none is counted through another.
#include "common.h"

struct sized {
  void *block;
  size_t size;
};

static _Alignas(64) char arena[1 << 22];
static size_t used;

static __attribute__((noipa)) void *take(size_t size) {
  return arena + __atomic_fetch_add(&used, (size + 127) & -64, __ATOMIC_RELAXED);
}

#define GETS(name, size, ...) \
  __attribute__((noipa)) void *name(__VA_ARGS__) { return use(take(size)); }
#define GETS_SIZED(name, ...)                             \
  __attribute__((noipa)) struct sized name(__VA_ARGS__) { \
    return (struct sized){take(size), size + 7};          \
  }
#define PUTS(name, ...) \
  __attribute__((noipa)) void name(__VA_ARGS__) { use(take(0)); }

GETS(malloc, size, size_t size)
GETS(TCMallocInternalMalloc, size, size_t size)
PUTS(free, void *block)
PUTS(mi_free, void *block)

GETS(mi_theap_malloc, size, void *theap, size_t size)
GETS(mi_theap_calloc, count *size, void *theap, size_t count, size_t size)
GETS(mi_theap_realloc, size, void *theap, void *block, size_t size)
GETS(mi_umalloc, *usable = size, size_t size, size_t *usable)
GETS(mi_ucalloc, *usable = count * size, size_t count, size_t size, size_t *usable)
GETS(mi_urealloc, *after = size, void *block, size_t size, size_t *before, size_t *after)
PUTS(mi_ufree, void *block, size_t *usable)
PUTS(mi_free_small, void *block)

GETS_SIZED(__size_returning_new, size_t size)
GETS_SIZED(tcmalloc_size_returning_operator_new_nothrow, size_t size)
GETS_SIZED(__size_returning_new_aligned_hot_cold, size_t size, size_t alignment, char heat)
GETS_SIZED(tcmalloc_size_returning_operator_new_aligned_hot_cold_nothrow, size_t size,
           size_t alignment, char heat)
GETS_SIZED(__alloc_token_1___size_returning_new, size_t size)
GETS(__alloc_token_1__Znwm, size, size_t size)
GETS(__alloc_token_1__ZnwmRKSt9nothrow_t, size, size_t size, void *nothrow)
GETS(__alloc_token_0_calloc, count *size, size_t count, size_t size)
