// Leaks up to 256 MiB, slowly, from generated code that its perf map names.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BLOCK_SIZE = 64 << 10, BLOCK_COUNT = 4096 };

// A function with a frame pointer, which calls its argument.
#if defined(__x86_64__)
static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
#else
static const unsigned code[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0000, 0xa8c17bfd, 0xd65f03c0};
#endif

static void *volatile last_block;

static void leak_block(void) { last_block = memset(malloc(BLOCK_SIZE), 1, BLOCK_SIZE); }

int main(void) {
  int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
  char *page = mmap(NULL, sizeof code, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(page, code, sizeof code);
  __builtin___clear_cache(page, page + sizeof code);

  char path[64];
  snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
  FILE *map = fopen(path, "w");
  fprintf(map, "%lx %zx generated_function\n", (unsigned long)page, sizeof code);
  fclose(map);

  for (int i = 0; i < BLOCK_COUNT; i++) {
    ((void (*)(void (*)(void)))page)(leak_block);
    usleep(20000);
  }
  pause();
}
