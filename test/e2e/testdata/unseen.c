// unseen SCENE: memory that a hook may miss, and code that a probe may not survive.
#include "expect.h"
#include <link.h>
#include <string.h>
#include <sys/mman.h>

NAMED void kept(void) { memset(use(malloc(MIB)), 1, MIB); }

// Puts a copy of the program's code in its place, as programs do to get huge pages.
static int move_text(struct dl_phdr_info *program, size_t size, void *unused) {
  for (int i = 0; i < program->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &program->dlpi_phdr[i];
    if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
    size_t page = getpagesize(), start = (program->dlpi_addr + segment->p_vaddr) & -page;
    size_t length =
        (program->dlpi_addr + segment->p_vaddr + segment->p_memsz - start + page - 1) & -page;
    char *copy = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, (void *)start, length);
    __builtin___clear_cache(copy, copy + length);
    if (mprotect(copy, length, PROT_READ | PROT_EXEC) ||
        mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
      exit(1);
    // Only a change of protection tells a profiler of the new mapping.
    mprotect((void *)start, length, PROT_READ | PROT_WRITE | PROT_EXEC);
  }
  return 1;
}

int main(int argc, char **argv) {
  const char *scene = argv[1];
  if (!strcmp(scene, "move-first")) dl_iterate_phdr(move_text, NULL);
  stop_at("ready");
  if (!strcmp(scene, "move-later")) {
    char line;
    dl_iterate_phdr(move_text, NULL);
    // Not stop_at, which allocates.
    if (write(STDOUT_FILENO, "moved\n", 6) < 0 || read(STDIN_FILENO, &line, 1) < 0) return 1;
  }
  if (!strcmp(scene, "mmap")) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    memset(use(mmap(NULL, 40 * MIB, PROT_READ | PROT_WRITE, flags, -1, 0)), 1, 40 * MIB);
  } else {
    for (int i = 0; i < 40; i++) kept();
    expect("kept", MIB, 40, 40);
  }
  stop_at("done");
}
