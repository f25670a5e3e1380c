// Has seccomp kill it on the system call whose number is argv[1]. With "poll" it then waits with a
// timeout; with "fork", it is a child that enters the sandbox.
#include "common.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static void forbid(int call) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
          !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

int main(int argc, char **argv) {
  const char *way = argc > 2 ? argv[2] : "";
  free(use(malloc(1)));
  if (!strcmp(way, "fork")) {
    pause_at("ready");
    if (fork() == 0) forbid(atoi(argv[1])), use(malloc(5001)), _exit(0);
    int status;
    dprintf(1, "%d\n", wait(&status));
    REQUIRE(status == 0);
  } else if (!strcmp(way, "poll")) {
    forbid(atoi(argv[1])), say("ready");
    REQUIRE(poll(&(struct pollfd){0, POLLIN}, 1, 3600000) == 1);
  } else {
    forbid(atoi(argv[1])), pause_at("ready");
    free(use(malloc(5001)));
  }
  pause_at("done");
}
