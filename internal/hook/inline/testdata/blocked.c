// Blocks in the system call that argv[1] names, and requires it to end as if nothing had happened.
#include "common.h"
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

int main(int argc, char **argv) {
  const char *call = argv[1];
  sigset_t mask, after;
  sigemptyset(&mask), sigaddset(&mask, SIGUSR1), sigprocmask(SIG_SETMASK, &mask, NULL);
  int epoll = epoll_create1(0);
  struct epoll_event event = {.events = EPOLLIN};
  epoll_ctl(epoll, EPOLL_CTL_ADD, 0, &event);
  struct pollfd input = {0, POLLIN};
  struct timespec nap = {1, 0}, hour = {3600, 0};
  sigset_t none;
  sigemptyset(&none);
  char c;

  say("ready");
  if (!strcmp(call, "read")) REQUIRE(read(0, &c, 1) == 1);
  if (!strcmp(call, "poll")) REQUIRE(poll(&input, 1, 3600000) == 1);
  if (!strcmp(call, "ppoll")) REQUIRE(ppoll(&input, 1, &hour, &none) == 1);
  if (!strcmp(call, "epoll_wait")) REQUIRE(epoll_wait(epoll, &event, 1, 3600000) == 1);
  // These two cannot wait for input, so they are repeated until there is some.
  while (!strcmp(call, "sigtimedwait") && poll(&input, 1, 0) != 1) {
    REQUIRE(sigtimedwait(&mask, NULL, &nap) < 0 && errno == EAGAIN);
  }
  while (!strcmp(call, "nanosleep") && poll(&input, 1, 0) != 1) {
    double start = seconds_now();
    REQUIRE(nanosleep(&nap, NULL) == 0 && seconds_now() - start >= 1);
  }
  sigprocmask(SIG_SETMASK, NULL, &after);
  REQUIRE(sigismember(&after, SIGUSR1) && !sigismember(&after, SIGTERM));
  free(use(malloc(100)));
  say("done");
}
