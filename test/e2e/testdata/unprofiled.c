// Prints the minimum nanoseconds that each operation takes. Under QEMU's -icount shift=0, a
// nanosecond is one instruction.
#include "expect.h"
#include <string.h>
#include <sys/mman.h>

enum { ROUNDS = 20, REPEATS = 256, PAGE = 4096 };

static char *map_pages(int page_count) {
  return mmap(0, page_count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static double time_faults(void) {
  volatile char *pages = map_pages(REPEATS);
  double start = now(CLOCK_MONOTONIC);
  for (int i = 0; i < REPEATS; i++) pages[i * PAGE] = 1;
  double seconds = now(CLOCK_MONOTONIC) - start;
  munmap((void *)pages, REPEATS * PAGE);
  return seconds;
}

static double time_mappings(void) {
  double start = now(CLOCK_MONOTONIC);
  for (int i = 0; i < REPEATS; i++) munmap(map_pages(16), 16 * PAGE);
  return now(CLOCK_MONOTONIC) - start;
}

static double time_madvise(void) {
  char *page = map_pages(1);
  double start = now(CLOCK_MONOTONIC);
  for (int i = 0; i < REPEATS; i++) madvise(page, PAGE, MADV_DONTNEED);
  double seconds = now(CLOCK_MONOTONIC) - start;
  munmap(page, PAGE);
  return seconds;
}

static double find_minimum(double (*time_operation)(void)) {
  double minimum = time_operation();
  for (int round = 1; round < ROUNDS; round++) {
    double seconds = time_operation();
    if (seconds < minimum) minimum = seconds;
  }
  return minimum * 1e9 / REPEATS;
}

int main(void) {
  printf("%.0f %.0f %.0f\n", find_minimum(time_faults), find_minimum(time_mappings),
         find_minimum(time_madvise));
}
