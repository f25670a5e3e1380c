// For each line of input, faults in 64 MiB, and prints the CPU nanoseconds that one fault took.
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

enum { SIZE = 64 << 20, PAGE = 4096 };

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(void) {
  setlinebuf(stdout);
  puts("ready");
  volatile char *pages = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise((void *)pages, SIZE, MADV_NOHUGEPAGE);
  while (getchar() == '\n') {
    madvise((void *)pages, SIZE, MADV_DONTNEED);
    double start = nanoseconds();
    for (long at = 0; at < SIZE; at += PAGE) pages[at] = 1;
    printf("%g\ndone\n", (nanoseconds() - start) / (SIZE / PAGE));
  }
}
