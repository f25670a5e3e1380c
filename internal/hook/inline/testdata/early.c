// A library that starts before the hook does, and tests for a function that only jemalloc has.
#include "common.h"

void sdallocx(void *, size_t, int) __attribute__((weak));

__attribute__((constructor)) static void construct(void) {
  void *block = use(malloc(8));
  sdallocx ? sdallocx(block, 8, 0) : free(block);
}
