// launcher STEP... -- PROGRAM ARG...: confines itself by each step, and executes the program.
#include "filters.h"
#include <sched.h>

int main(int argc, char **argv) {
  for (argv++; strcmp(*argv, "--"); argv++) {
    if (!strcmp(*argv, "network")) REQUIRE(!unshare(CLONE_NEWNET));
    if (!strcmp(*argv, "container-filter")) install_container_filter();
    if (!strcmp(*argv, "allow-list")) install_allow_list();
    if (!strcmp(*argv, "no-setns")) {
      struct sock_filter rules[] = {LOAD_NUMBER, RETURN_FOR(setns, SECCOMP_RET_ERRNO | EPERM),
                                    RETURN_FOR(openat2, SECCOMP_RET_ERRNO | ENOSYS),
                                    RETURN(SECCOMP_RET_ALLOW)};
      install_filter(FILTER(rules));
    }
  }
  REQUIRE(!execv(argv[1], argv + 1));
}
