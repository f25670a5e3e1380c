// Has data that reads like the headers of mapped chunks, beside and inside true ones.
#include "common.h"

#include <sys/mman.h>

enum { PAGES = 16, IS_MAPPED = 2 };
char *g_blocks[8], *g_own;

static void forge(char *page, size_t size) { ((size_t *)page)[1] = size | IS_MAPPED; }

int main(int argc, char **argv) {
  size_t page = getpagesize(), step = MIB / 2;
  g_blocks[0] = malloc(MIB);
  g_own = mmap(NULL, 64 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (int i = 1; i < 8; i++) g_blocks[i] = malloc((i + 1) * MIB);
  opaque(malloc(20 * MIB));
  for (size_t i = 1; i < 100; i++) forge(g_own + i * step, (PAGES + 3 * i) * page);
  forge(g_own + 101 * step, MIB + page);     // as large as a true one
  forge(g_own + 127 * step, 2 * MIB);        // covers a true one
  forge(g_blocks[5] - 16 + step, 4 * page);  // inside a true one
  if (!strcmp(argv[1], "corrupt")) ((size_t *)g_blocks[7])[-1] = 0;
  checkpoint("ready");
}
