// Loads the library argv[1] and prints its function's address. Then it takes the steps in the
// other arguments, and waits for a line after each.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void checkpoint(const char *word) {
  puts(word);
  fflush(stdout);
  if (getchar() == EOF) exit(0);
}

int main(int argc, char **argv) {
  checkpoint("ready");
  void *library = dlopen(argv[1], RTLD_NOW);
  void *function = ((void *(*)(void))dlsym(library, "entry"))();
  size_t size = getpagesize();
  char *page = (char *)((uintptr_t)function & -size), *saved = memcpy(malloc(size), page, size);
  printf("%p\n", function);
  checkpoint("loaded");
  for (int i = 2; i < argc; i++) {
    if (!strcmp(argv[i], "unload")) dlclose(library);
    if (!strcmp(argv[i], "replace") && mmap(page, size, PROT_READ | PROT_WRITE | PROT_EXEC,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page)
      return 1;
    if (!strcmp(argv[i], "copy")) memcpy(page, saved, size);
    if (!strcmp(argv[i], "generate")) memset(page, 0x42, size);
    checkpoint(argv[i]);
  }
  _exit(0);
}
