// An inlined loop that starts at the unit's first byte, where gcc gives it an empty range.
#include <stdlib.h>

void *volatile last;

static inline __attribute__((always_inline)) void take(void) { last = malloc(100); }

static inline __attribute__((always_inline)) void take_all(void) {
  for (int i = 0; i < 50; i++) take();
}

void fill(void) { take_all(); }
