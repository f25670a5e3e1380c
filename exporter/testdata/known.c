// Keeps 8 MiB in one function, and frees 5 MiB in another.
#include <stdlib.h>

static void *volatile sink;

__attribute__((noipa)) static void keep(void) {
  for (int i = 0; i < 8; i++) sink = malloc(1 << 20);
}

__attribute__((noipa)) static void drop(void) {
  for (int i = 0; i < 5; i++) free(sink = malloc(1 << 20));
}

int main(void) {
  keep();
  drop();
}
