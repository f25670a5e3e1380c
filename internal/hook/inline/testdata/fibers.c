// Fibers that switch inside pool.c or wrapper.c. The arguments are how many threads take turns to
// run them, and how many blocks of each size a fiber makes.
#include "common.h"
#include <semaphore.h>
#include <ucontext.h>

#define OPTIONAL __attribute__((weak))
OPTIONAL extern void (*pool_interrupt)(void), (*wrapper_interrupt)(void);
OPTIONAL void *pool_get(size_t), *pool_resize(void *, size_t), pool_put(void *);

enum { FIBERS = 50 };
static ucontext_t fibers[FIBERS], scheduler;
static char stacks[FIBERS][16 << 10];
static int current = -1, finished, threads, count;
static sem_t turns[2];

static void yield(void) {
  if (current >= 0) swapcontext(&fibers[current], &scheduler);
}

static void work(void) {
  for (int i = 0; i < count; i++) {
    if (pool_get) {
      pool_put(pool_resize(pool_get(1000), 1500));
    } else {
      free(use(malloc(1000))), free(use(calloc(3, 500)));
    }
  }
  for (finished++;;) yield();
}

static void *schedule(void *number) {
  long self = (long)number;
  for (int last = 0; !last; sem_post(&turns[(self + 1) % threads])) {
    sem_wait(&turns[self]);
    for (current = 0; current < FIBERS; current++) swapcontext(&scheduler, &fibers[current]);
    current = -1, last = finished == FIBERS;
  }
  return NULL;
}

int main(int argc, char **argv) {
  threads = atoi(argv[1]), count = atoi(argv[2]);
  *(pool_get ? &pool_interrupt : &wrapper_interrupt) = yield;
  for (int i = 0; i < FIBERS; i++) {
    getcontext(&fibers[i]);
    fibers[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = sizeof stacks[i]};
    makecontext(&fibers[i], work, 0);
  }
  sem_init(&turns[0], 0, 1), sem_init(&turns[1], 0, 0);
  pthread_t second;
  if (threads == 2) pthread_create(&second, NULL, schedule, (void *)1);
  pause_at("ready");
  schedule(0);
  if (threads == 2) pthread_join(second, NULL);
  expect(1000, FIBERS * count, 0), expect(1500, FIBERS * count, 0);
  expect(1016, 0, 0), expect(1516, 0, 0);
  pause_at("done");
}
