// When it reads a line, writes a few pages on each CPU: too few to leave that CPU's share of the
// RSS counter.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGES_PER_CPU = 13, PAGE = 4096 };

static void stop_at(const char *word) { puts(word), fflush(stdout), getchar(); }

int main(void) {
  stop_at("ready");
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    cpu_set_t cpus = {};
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) continue;
    char *pages =
        mmap(0, PAGES_PER_CPU * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < PAGES_PER_CPU; i++) pages[i * PAGE] = 1;
  }
  stop_at("done");
}
