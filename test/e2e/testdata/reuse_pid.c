// reuse_pid PID PROGRAM ARGS: runs a program under a chosen process ID.
#include "expect.h"
#include <linux/sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
  pid_t wanted = atoi(argv[1]);
  struct clone_args args = {.exit_signal = SIGCHLD, .set_tid = (size_t)&wanted, .set_tid_size = 1};
  long child = syscall(SYS_clone3, &args, sizeof args);
  if (!child) execv(argv[2], argv + 2);
  return child <= 0 || wait(NULL) < 0;
}
