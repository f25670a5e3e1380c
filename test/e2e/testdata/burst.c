// burst THREADS COUNT: threads with 16 KiB of thread-local variables, which all allocate at once.
#include "expect.h"
#include <pthread.h>

static long count;
static pthread_barrier_t start;
__thread char variables[16 << 10];

NAMED void *in_burst(void) { return use(malloc(5000)); }

static void *allocate(void *unused) {
  free(use(malloc(4999)));
  pthread_barrier_wait(&start);
  pthread_barrier_wait(&start);
  for (long i = 0; i < count; i++) free(in_burst());
  return variables;
}

int main(int argc, char **argv) {
  int threads = atoi(argv[1]);
  pthread_t ids[threads];
  count = atol(argv[2]);
  stop_at("ready");
  pthread_barrier_init(&start, NULL, threads + 1);
  for (int i = 0; i < threads; i++) pthread_create(&ids[i], NULL, allocate, NULL);
  pthread_barrier_wait(&start);
  stop_at("started");
  pthread_barrier_wait(&start);
  for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
  stop_at("done");
}
