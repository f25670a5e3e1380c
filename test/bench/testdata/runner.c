// For each line of input, runs its arguments as a command, and prints that command's CPU seconds
// and peak RSS in KiB. It stays the same process, so one profiler can follow many runs.
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
  setlinebuf(stdout);
  puts("ready");
  while (getchar() == '\n') {
    pid_t child = fork();
    if (child == 0) {
      int null = open("/dev/null", O_RDWR);
      dup2(null, 0);
      dup2(null, 1);
      execvp(argv[1], argv + 1);
      _exit(127);
    }
    int status;
    struct rusage used;
    if (wait4(child, &status, 0, &used) != child || status != 0) return 1;
    struct timeval user = used.ru_utime, kernel = used.ru_stime;
    printf("%g %ld\ndone\n", user.tv_sec + kernel.tv_sec + (user.tv_usec + kernel.tv_usec) / 1e6,
           used.ru_maxrss);
  }
}
