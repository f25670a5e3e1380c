// While a realloc of pool.c has freed its block but not returned, another thread gets that address.
#include "common.h"
#include <malloc.h>

extern void (*pool_interrupt)(void);
extern int pool_busy_registers;
void *pool_get(size_t), *pool_resize(void *, size_t);

static void *old;
static int interrupts;

static void *take_address(void *unused) { return use(malloc(5016)); }

static void interrupt(void) {
  pthread_t thread;
  void *taken;
  if (++interrupts != 3) return;
  REQUIRE(!pthread_create(&thread, NULL, take_address, NULL) && !pthread_join(thread, &taken));
  REQUIRE(taken == old);
}

int main(void) {
  // With one arena, and a thread's stack and cache at hand, nothing else takes the address.
  mallopt(M_ARENA_MAX, 1);
  pthread_t thread;
  REQUIRE(!pthread_create(&thread, NULL, take_address, NULL) && !pthread_join(thread, NULL));
  pool_interrupt = interrupt, pool_busy_registers = 1;
  pause_at("ready");
  old = pool_get(5000);
  use(malloc(7000));
  use(pool_resize(old, 50000));
  expect(5000, 1, 0), expect(5016, 1, 1), expect(50000, 1, 1);
  pause_at("done");
}
