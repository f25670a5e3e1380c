#include "_cgo_export.h"
#include <pthread.h>
#include <stdlib.h>

// Moves Go's own thread-local variable from its usual place.
__thread void *volatile last[5];

__attribute__((noipa)) void keep(size_t size) { last[0] = malloc(size); }

__attribute__((noipa)) void call_back(int depth) {
  calledBack(depth);
  last[1] = NULL;
}

static void *run_thread(void *unused) {
  call_back(-1);
  return unused;
}

void call_back_on_thread(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, run_thread, NULL);
  pthread_join(thread, NULL);
}
