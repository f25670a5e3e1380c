// Allocates 100 blocks from a pool when it reads a line, and frees them when it reads another.
#include <stdio.h>

static char pool[100];

__attribute__((noipa)) void *pool_get(size_t size, int index) { return &pool[index]; }
__attribute__((noipa)) void pool_put(void *block) { __asm__ volatile("nop"); }

static void stop_at(const char *word) { puts(word), fflush(stdout), getchar(); }

int main(void) {
  stop_at("ready");
  for (int i = 0; i < 100; i++) pool_get(5000, i);
  stop_at("allocated");
  for (int i = 0; i < 100; i++) pool_put(&pool[i]);
  stop_at("freed");
}
