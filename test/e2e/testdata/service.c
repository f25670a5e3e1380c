// service MODE: runs until it is killed. "quiet" leaks a little, "hot" does nothing but allocate,
// "leaking" does both, and "parent" is quiet, but forks a quiet child that names itself "shy"; with
// another argument, a grandchild. On SIGUSR1 each process says whether its malloc carries a
// breakpoint, and then makes the file "answered". On SIGUSR2 it names itself "renamed".
#include "expect.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>

NAMED void drip(void) { use(malloc(MIB)); }
NAMED void spin(void) { free(use(malloc(4000))); }

static unsigned char pristine[32];

static void report(int signal) {
  char name[16];
  prctl(PR_GET_NAME, name);
  int same = !memcmp(pristine, use(malloc), sizeof pristine);
  dprintf(STDOUT_FILENO, "%s is %s\n", name, same ? "untouched" : "probed");
  close(creat("answered", 0644));
}

static void take_new_name(int signal) { prctl(PR_SET_NAME, "renamed"); }

int main(int argc, char **argv) {
  signal(SIGUSR1, report), signal(SIGUSR2, take_new_name);
  // From the file, since in memory it may be probed already.
  Dl_info libc;
  dladdr(use(malloc), &libc);
  off_t offset = (char *)use(malloc) - (char *)libc.dli_fbase;
  if (pread(open(libc.dli_fname, O_RDONLY), pristine, sizeof pristine, offset) < 0) return 1;
  while (!strcmp(argv[1], "hot")) spin();
  for (double next = 0; !strcmp(argv[1], "leaking"); spin())
    if (now(CLOCK_MONOTONIC) > next) drip(), next = now(CLOCK_MONOTONIC) + 0.05;
  for (int parent = !strcmp(argv[1], "parent");; usleep(50000)) {
    drip();
    if (parent && memcmp(pristine, use(malloc), sizeof pristine)) {
      parent = 0;
      if (fork()) continue;
      if (argc > 2 && fork()) _exit(0);
      prctl(PR_SET_NAME, "shy");
    }
  }
}
