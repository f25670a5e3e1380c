// Inlining, clones, aliases and discarded code, for the symbolizer to name.
#include <stdlib.h>

#include "store.h"

void *registry[64];

// The linker drops this, and leaves its debug information at address 0, over the real code.
void unused(volatile int *p) {
#define TIMES8(x) x x x x x x x x
  TIMES8(TIMES8(TIMES8(TIMES8(*p += 3;))))
}

__attribute__((noinline)) static void *hidden(size_t size, int zeroed) {
  void *block = zeroed ? calloc(1, size) : grow(size);
  if (block == NULL) {
    abort();
  }
  return registry[size % 64] = block;
}

__attribute__((noinline)) void *__store_put(size_t size) { return registry[0] = hidden(size, 0); }

extern void *store_put(size_t size) __attribute__((weak, alias("__store_put")));

int main(int argc, char **argv) { return store_put(argc) == argv; }
