// sequence BATCHES ROUNDS SIZE [SIZE]: allocates the sizes in turn, and stops after each batch.
// With ROUNDS below zero, each round has a thread of its own.
#include "expect.h"
#include <pthread.h>

static size_t sizes[2];

NAMED void first(void) { free(use(malloc(sizes[0]))); }
NAMED void second(void) { free(use(malloc(sizes[1]))); }

static void *one_round(void *unused) {
  first();
  if (sizes[1]) second();
  return NULL;
}

int main(int argc, char **argv) {
  long batches = atol(argv[1]), rounds = labs(atol(argv[2]));
  for (int i = 3; i < argc; i++) sizes[i - 3] = atol(argv[i]);
  stop_at("ready");
  for (long batch = 0; batch < batches; batch++) {
    for (long round = 0; round < rounds; round++) {
      pthread_t thread;
      if (argv[2][0] != '-')
        one_round(NULL);
      else if (pthread_create(&thread, NULL, one_round, NULL) || pthread_join(thread, NULL))
        return 1;
    }
    stop_at("batch");
  }
  expect("first", sizes[0], batches * rounds, 0);
  if (sizes[1]) expect("second", sizes[1], batches * rounds, 0);
  stop_at("done");
}
