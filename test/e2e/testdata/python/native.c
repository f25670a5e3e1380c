// What frames.py calls through ctypes.
#include <pthread.h>
#include <stdlib.h>

void *volatile kept;

void allocate_in_c(int size) { kept = malloc(size); }

__attribute__((noinline)) void *call_back(void *function) {
  ((void (*)(void))function)();
  return kept;
}

void call_back_on_thread(void *function) {
  pthread_t thread;
  pthread_create(&thread, NULL, call_back, function);
  pthread_join(thread, NULL);
}
