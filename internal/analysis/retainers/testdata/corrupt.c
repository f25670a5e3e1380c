// Damages its heap in the way that the argument names.
#include "common.h"

size_t *g_blocks[40];

int main(int argc, char **argv) {
  checkpoint("ready");
  size_t size = !strcmp(argv[1], "bin") ? 5000 : !strcmp(argv[1], "mapped") ? MIB : 40;
  for (int i = 0; i < 40; i++) g_blocks[i] = calloc(1, size);
  size_t *victim = g_blocks[20];
  if (!strcmp(argv[1], "zero-size")) victim[-1] = 0;
  if (!strcmp(argv[1], "overflow")) memset(victim, 'x', 100);
  if (!strcmp(argv[1], "mapped")) victim[-1] = 0;
  if (!strcmp(argv[1], "bin") || !strcmp(argv[1], "tcache") || !strcmp(argv[1], "loop")) {
    free(opaque(g_blocks[10]));
    free(opaque(victim));
    *victim = !strcmp(argv[1], "loop") ? (size_t)victim ^ (size_t)victim >> 12 : 0x4141414140;
  }
  if (!strcmp(argv[1], "twice")) {
    for (int i = 0; i < 3; i++) free(opaque(g_blocks[20 + i % 2]));
  }
  if (write(1, "corrupt\n", 8) == 8) pause();
}
