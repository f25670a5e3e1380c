// Keeps 100 sessions under a global and loses 100 replies, each of 64 KiB, and then exits with 7.
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 100, SIZE = 64 << 10 };
void *g_sessions[COUNT];

__attribute__((noipa)) static void remember(int i) { g_sessions[i] = calloc(1, SIZE); }

__attribute__((noipa)) static void reply(void) {
  void *volatile lost = calloc(1, SIZE);
  if (lost) lost = NULL;
}

static void checkpoint(const char *word) {
  dprintf(1, "%s\n", word);
  getchar();
}

int main(void) {
  checkpoint("ready");
  for (int i = 0; i < COUNT; i++) reply(), remember(i);
  checkpoint("done");
  return 7;
}
