// For each line of input, prints the CPU time in ns of one malloc(64) and free, over about 15 ms.
// With the arguments COUNT and SIZE, it first allocates such blocks, which it never touches or
// frees.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Many addresses, since whether free takes a hook's slow path depends on the address.
static void *blocks[1024];

static double cpu_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

static double time_pairs(void) {
  double start = cpu_ns(), spent = 0;
  unsigned done = 0;
  for (unsigned end = 64; spent < 10e6; end *= 2, spent = cpu_ns() - start) {
    for (; done < end; done++) {
      free(blocks[done % 1024]);
      blocks[done % 1024] = malloc(64);
    }
  }
  return spent / done;
}

int main(int argc, char **argv) {
  setlinebuf(stdout);
  puts("ready");
  for (int held = argc > 1 ? atoi(argv[1]) : 0; getchar() == '\n';) {
    for (; held > 0; held--)
      if (!malloc(atol(argv[2]))) return 1;
    printf("%g\ndone\n", time_pairs());
  }
}
