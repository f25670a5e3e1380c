// Threads that do nothing but allocate and free, and lose no block.
#include "common.h"

enum { SLOTS = 2000 };
void *volatile g_slots[3][SLOTS];

static void *churn(void *row) {
  void *volatile *slots = g_slots[(size_t)row];
  for (unsigned seed = (size_t)row;;) {
    for (int i = 0; i < SLOTS; i++) slots[i] = malloc(rand_r(&seed) % (i % 100 ? 120 : 9000));
    for (int i = 0; i < SLOTS; i++) {
      void *block = slots[i];
      slots[i] = NULL;
      free(block);
    }
  }
  return NULL;
}

int main(void) {
  pthread_t thread;
  for (size_t row = 0; row < 3; row++) pthread_create(&thread, NULL, churn, (void *)row);
  checkpoint("ready");
  checkpoint("alive");
}
