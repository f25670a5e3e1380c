// Maps a file, and maps it anew for each line of its input.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
  do {
    if (mmap(NULL, 1, PROT_READ, MAP_PRIVATE, open(argv[1], O_RDONLY), 0) == MAP_FAILED) return 1;
    puts("ready");
    fflush(stdout);
  } while (getchar() != EOF);
}
