// Allocates 64 blocks of 16 MiB and frees half. At the default interval, each is all but certain to
// be sampled. With an argument it waits for a line before and after that.
#include <stdio.h>
#include <stdlib.h>

static void *volatile blocks[64];

__attribute__((noinline)) void hold_blocks(void) {
  for (int i = 0; i < 64; i++) blocks[i] = malloc(16 << 20);
  for (int i = 0; i < 64; i += 2) free(blocks[i]);
}

static void checkpoint(const char *word) {
  puts(word);
  fflush(stdout);
  getchar();
}

int main(int argc, char **argv) {
  if (argc > 1) checkpoint("ready");
  hold_blocks();
  if (argc > 1) checkpoint("held");
  return 7;
}
