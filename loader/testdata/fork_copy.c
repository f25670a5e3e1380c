// When it reads a line, writes to the first half of its zero-filled pages while a child maps them,
// and to the second half after that child has exited. It prints their range before "done".
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 2 << 20 };

static void stop_at(const char *word) { puts(word), fflush(stdout), getchar(); }

int main(void) {
  char *pages = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(pages, SIZE, MADV_NOHUGEPAGE);
  memset(pages, 0, SIZE);
  stop_at("ready");
  pid_t child = fork();
  if (!child) pause(), _exit(0);
  memset(pages, 1, SIZE / 2);
  kill(child, SIGKILL);
  wait(0);
  memset(pages + SIZE / 2, 1, SIZE / 2);
  printf("%lu %lu\n", (long)pages, (long)pages + SIZE);
  stop_at("done");
}
