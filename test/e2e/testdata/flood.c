// flood COUNT [DEEP]: threads that hand blocks to each other, so that addresses are reused at once.
// Some blocks are made before the flood and freed at its end. DEEP calls with a large stack go
// first.
#include "expect.h"
#include <pthread.h>

enum { THREADS = 3, EARLY = 2000 };
static long count;
static void *passed;

NAMED void *early(void) { return use(malloc(5000)); }
NAMED void *churned(void *old) { return use(realloc(old, 6000)); }

NAMED void *deep(void *old) {
  char frame[40 << 10];
  use(frame);
  return use(realloc(old, 4096));
}

static void *churn(void *unused) {
  for (long i = 0; i < count; i++) {
    void *mine = __atomic_exchange_n(&passed, churned(NULL), __ATOMIC_ACQ_REL);
    free(churned(mine));
  }
  return NULL;
}

int main(int argc, char **argv) {
  static void *blocks[EARLY];
  count = atol(argv[1]);
  stop_at("ready");
  for (int i = 0; i < EARLY; i++) blocks[i] = early();
  stop_at("filled");
  for (long left = argc > 2 ? atol(argv[2]) : 0; left > 0; left--) passed = deep(passed);
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, churn, NULL);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  free(passed);
  for (int i = 0; i < EARLY; i++) free(blocks[i]);
  expect("early", 5000, EARLY, 0);
  expect("churned", 6000, 2 * THREADS * count, 0);
  stop_at("done");
}
