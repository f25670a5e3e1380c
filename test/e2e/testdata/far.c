// Allocates and touches memory where the callers are far from the stack pointer: in a handler on an
// alternate stack, and below a frame that is larger than a copy of the stack.
#include "expect.h"
#include <pthread.h>
#include <signal.h>
#include <string.h>

static int nests;  // whether to try an alternate stack that is within the thread's own

enum { SIZE = 8 * MIB, ALTERNATE_BYTES = 64 << 10 };

NAMED void fill(void) { use(memset(use(malloc(SIZE)), 1, SIZE)); }

NAMED void handler(int number) { fill(), use(NULL); }

NAMED void interrupted(void *alternate) {
  sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = ALTERNATE_BYTES}, NULL);
  raise(SIGUSR1);
  sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
}

NAMED void large(void) {
  char frame[MIB];
  use(frame), fill(), use(frame);
}

NAMED void *each(void *unused) {
  char within[ALTERNATE_BYTES];
  interrupted(malloc(ALTERNATE_BYTES));
  if (nests) interrupted(within);
  large();
  return unused;
}

int main(int argc, char **argv) {
  pthread_t thread;
  nests = !strcmp(argv[1], "true");
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
  stop_at("ready");
  each(NULL);
  pthread_create(&thread, NULL, each, NULL);
  pthread_join(thread, NULL);
  expect("interrupted", SIZE, 2 + 2 * nests, 2 + 2 * nests);
  expect("large", SIZE, 2, 2);
  stop_at("done");
}
