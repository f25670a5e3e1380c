// flood RATE SECONDS: for each line of input, allocates and frees RATE blocks of 4 KiB a second, or
// as many as it can, from 256 stacks that are 30 frames deep below main.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

__attribute__((noipa)) static void descend(int depth, unsigned char path) {
  volatile char locals[96];
  if (depth == 1) {
    free(malloc(4096));
    locals[0] = 0;
  } else if (path & 1) {
    descend(depth - 1, path >> 1);
    locals[1] = 1;
  } else {
    descend(depth - 1, path >> 1);
    locals[2] = 2;
  }
  (void)locals;
}

int main(int argc, char **argv) {
  double rate = atof(argv[1]), length = atof(argv[2]);
  setlinebuf(stdout);
  puts("ready");
  while (getchar() == '\n') {
    long made = 0;
    for (double start = seconds(), elapsed = 0; elapsed < length; elapsed = seconds() - start) {
      if (made < rate * elapsed)
        descend(30, made++);
      else
        usleep(1000);
    }
    printf("%ld\ndone\n", made);
  }
}
