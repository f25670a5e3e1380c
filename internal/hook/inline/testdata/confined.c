// confined RESTRICTION [pause]: confines itself so that a child cannot send a ring, and forks one
// that leaks 10 MiB.
#include "filters.h"
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

static void apply_restriction(const char *name) {
  if (!strcmp(name, "filter")) {
    struct sock_filter rules[] = {LOAD_NUMBER, RETURN_FOR(socket, SECCOMP_RET_KILL_PROCESS),
                                  RETURN(SECCOMP_RET_ALLOW)};
    install_filter(FILTER(rules));
  }
  if (!strcmp(name, "chroot")) {
    REQUIRE(!unshare(CLONE_NEWNET) && !chroot("/proc/self/fdinfo") && !setuid(1234));
  }
  if (!strcmp(name, "descriptor-limit")) REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}));
  if (!strcmp(name, "file-limit")) REQUIRE(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}));
}

static __attribute__((noipa)) void leak_blocks(void) {
  for (int i = 0; i < 10; i++) use(malloc(1 << 20));
}

int main(int argc, char **argv) {
  if (argc > 2) pause_at("ready");
  apply_restriction(argv[1]);
  pid_t child = fork();
  if (child == 0) leak_blocks(), _exit(0);
  int status;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  if (argc > 2) pause_at("done");
}
