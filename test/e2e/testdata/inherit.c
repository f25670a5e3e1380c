// With arguments, changes the attributes that survive an exec, and runs the arguments as a command.
// Without, prints those attributes.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static void change_attributes(void) {
  sigset_t blocked;
  sigemptyset(&blocked);
  for (int number = 1; number <= SIGRTMAX; number++) {
    signal(number, number % 3 == 0 ? SIG_DFL : SIG_IGN);
    if (number % 2 == 1) sigaddset(&blocked, number);
  }
  sigprocmask(SIG_SETMASK, &blocked, NULL);
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = 321;
  setrlimit(RLIMIT_NOFILE, &limit);
  prctl(PR_SET_TIMERSLACK, 123456);
  setpriority(PRIO_PROCESS, 0, 1);
  umask(027);
  fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK);
  dup2(STDIN_FILENO, 3);
  dup2(STDIN_FILENO, 40);
  setenv("INHERITED", "a\xff b", 1);
}

static void print_attributes(void) {
  for (int fd = 0; fd < 64; fd++) {
    int flags = fcntl(fd, F_GETFL);
    if (flags >= 0) printf("descriptor %d: %x\n", fd, flags);
  }
  char line[256];
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) {
    if (strstr(line, "SigBlk") || strstr(line, "SigIgn") || strstr(line, "Pnd"))
      fputs(line, stdout);
  }
  for (int resource = 0; resource < RLIM_NLIMITS; resource++) {
    struct rlimit limit;
    getrlimit(resource, &limit);
    printf("limit %d: %lu %lu\n", resource, limit.rlim_cur, limit.rlim_max);
  }
  printf("slack %d, nice %d, umask %o\n", prctl(PR_GET_TIMERSLACK), getpriority(PRIO_PROCESS, 0),
         umask(0));
  printf("%s, GODEBUG %s\n", getenv("INHERITED"), getenv("GODEBUG") ? "set" : "unset");
}

int main(int argc, char **argv) {
  if (argc == 1) {
    print_attributes();
    return 0;
  }
  change_attributes();
  execv(argv[1], argv + 1);
  return 1;
}
