// Prints what the sampler's integer maths gives: "RANDOM INTERVAL COUNTDOWN SIZE WEIGHT" a line.
#include <stdio.h>
#include "../../bpf/sampling.h"

int main(void) {
  const sampling_u64 intervals[] = {2, 10, 100, 4096, 512 << 10, MAX_INTERVAL};
  for (int i = 0; i < 6; i++) {
    for (unsigned step = 0; step < 2000; step++) {
      unsigned random = step < 32 ? ~0U >> step : step == 32 ? 0 : step * 2654435761U;
      sampling_u64 interval = intervals[i], size = 1 + random % (interval - 1);
      printf("%u %llu %llu %llu %llu\n", random, interval, draw_countdown(random, interval), size,
             fixed_weight(size, interval));
    }
  }
}
