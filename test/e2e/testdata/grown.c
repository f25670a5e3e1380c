// At "ready" it has 10 MiB of blocks, 30 MiB free between them, and 20 MiB of its own. Then it adds
// 40 MiB of blocks.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

enum { KIB = 1 << 10, MIB = 1 << 20, COUNT = 40 * KIB };
void *g_small[COUNT], *g_large[40];
char g_own[20 * MIB];

int main(void) {
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  for (int i = 0; i < COUNT; i++) g_small[i] = memset(malloc(KIB), 1, KIB);
  for (int i = 0; i < COUNT; i++) {
    if (i % 4) free(g_small[i]), g_small[i] = NULL;
  }
  memset(g_own, 1, sizeof g_own);
  dprintf(1, "ready\n");
  getchar();
  for (int i = 0; i < 40; i++) g_large[i] = memset(malloc(MIB), 1, MIB);
  dprintf(1, "done\n");
  getchar();
}
