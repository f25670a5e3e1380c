// A pool whose functions yield to other fibers, and can fail by longjmp. Fibers change threads at
// each round.
#include "expect.h"
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

enum { FIBERS = 12, STACK = 64 << 10, ROUNDS = 8, TOO_MUCH = 1 << 30 };
static ucontext_t fibers[FIBERS], scheduler;
static char stacks[FIBERS][STACK], pool[MIB], *next = pool;
static int current;
static jmp_buf failure;

NAMED void yield(void) { swapcontext(&fibers[current], &scheduler); }
NAMED void pool_put(void *block) { use(block); }
NAMED void *pool_get(size_t size) {
  if (size == TOO_MUCH) longjmp(failure, 1);
  if (current < FIBERS) yield();
  return (next += size) - size;
}
NAMED void *pool_grow(void *old, size_t size) {
  void *block = use(pool_get(size));
  pool_put(old);
  return use(block);
}

NAMED void *small(void) { return use(pool_get(100)); }
NAMED void *large(void) { return use(pool_get(3000)); }
NAMED void *grown(void *block) { return use(pool_grow(block, 700)); }

// Neighbours take different paths, so that a call paired with another's result shows.
NAMED void fiber(void) {
  if (current % 2) pool_put(large());
  grown(small());
  for (;;) yield();
}

NAMED void *round_of_fibers(void *unused) {
  for (current = 0; current < FIBERS; current++) swapcontext(&scheduler, &fibers[current]);
  return unused;
}

NAMED void *outlives_failure(void) { return use(pool_get(40)); }
NAMED void fails(void *block) {
  if (!setjmp(failure)) use(pool_grow(block, TOO_MUCH));
}

int main(void) {
  for (int i = 0; i < FIBERS; i++) {
    getcontext(&fibers[i]);
    fibers[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = STACK};
    makecontext(&fibers[i], fiber, 0);
  }
  stop_at("ready");
  for (int i = 0; i < ROUNDS; i += 2) {
    pthread_t other;
    round_of_fibers(0);
    pthread_create(&other, 0, round_of_fibers, 0);
    pthread_join(other, 0);
  }
  void *block = outlives_failure();
  fails(block);
  pool_put(block);
  expect("small", 100, FIBERS, 0);
  expect("large", 3000, FIBERS / 2, 0);
  expect("grown", 700, FIBERS, FIBERS);
  expect("outlives_failure", 40, 1, 0);
  expect("fails", TOO_MUCH, 0, 0);
  stop_at("done");
}
