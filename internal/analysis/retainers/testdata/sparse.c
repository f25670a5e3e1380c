// Has in RAM 10 MiB of blocks, 30 MiB of free chunks between them, and 20 MiB of its own.
#include "common.h"

enum { COUNT = 1024 };
void *g_blocks[4 * COUNT], *g_untouched;
char g_own[20 * MIB];

int main(void) {
  for (int i = 0; i < 4 * COUNT; i++) g_blocks[i] = memset(malloc(10 * KIB), 1, 10 * KIB);
  for (int i = 0; i < 4 * COUNT; i++) {
    if (i % 4 != 3) free(g_blocks[i]);
  }
  g_untouched = malloc(500 * MIB);
  memset(g_own, 1, sizeof g_own);
  checkpoint("ready");
  checkpoint("alive");
}
