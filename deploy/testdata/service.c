// A service that leaks 2 MiB every 50 ms, and holds 8 MiB for good. Options, in any order:
//   busy     also allocates too often for uprobes
//   sandbox  runs under a seccomp filter that allows everything
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static void *volatile last, *volatile cache;

__attribute__((noinline)) void forget_session(void) { last = malloc(2 * MIB); }

__attribute__((noinline)) void refill_cache(void) {
  free(cache);
  cache = malloc(8 * MIB);
}

__attribute__((noinline)) void handle_requests(void) {
  for (int i = 0; i < 5000; i++) {
    last = malloc(64);
    free(last);
  }
}

static int enter_sandbox(void) {
  struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  struct sock_fprog program = {1, &allow};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

int main(int argc, char **argv) {
  bool busy = false;
  for (int i = 1; i < argc; i++) {
    busy |= !strcmp(argv[i], "busy");
    if (!strcmp(argv[i], "sandbox") && enter_sandbox()) return 1;
  }
  for (;;) {
    forget_session();
    refill_cache();
    if (busy) handle_requests();
    usleep(50000);
  }
}
