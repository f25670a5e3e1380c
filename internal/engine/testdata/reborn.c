// Holds a block, fills an unread ring with the births and deaths of children, and then calls exec.
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void *volatile held;

// Without stdio, which allocates.
static void stop_at(const char *line) {
  char answer;
  if (write(STDOUT_FILENO, line, strlen(line)) < 0 || read(STDIN_FILENO, &answer, 1) != 1) exit(1);
}

int main(int argc, char **argv) {
  if (argc > 1) return stop_at("reborn\n"), 0;
  stop_at("ready\n");
  held = malloc(1 << 20);
  stop_at("holding\n");
  for (int i = 0; i < 1000; i++) {
    if (!vfork()) _exit(0);
    wait(NULL);
  }
  execl(argv[0], argv[0], "again", NULL);
}
