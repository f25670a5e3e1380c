// Threads that block, count signals, and come and go. It aborts if a blocked call is disturbed.
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

static long signals;

static void on_signal(int signal) { __atomic_fetch_add(&signals, 1, __ATOMIC_RELAXED); }

static void *block(void *kind) {
  struct epoll_event event;
  if (kind == (void *)0) poll(NULL, 0, 1000000);
  if (kind == (void *)1) sleep(1000);
  if (kind == (void *)2) epoll_wait(epoll_create1(0), &event, 1, -1);
  abort();
}

static void *nothing(void *unused) { return unused; }

static void *start_threads(void *unused) {
  for (pthread_t thread;; usleep(100)) {
    pthread_create(&thread, NULL, nothing, NULL);
    pthread_join(thread, NULL);
  }
  return unused;
}

// A signal that a thread sends to itself arrives before the call returns, unless it is lost.
static void *signal_self(void *unused) {
  for (long sent = 1;; sent++) {
    raise(SIGUSR1);
    if (signals != sent) abort();
  }
  return unused;
}

int main(void) {
  signal(SIGUSR1, on_signal);
  pthread_t thread;
  pthread_create(&thread, NULL, block, (void *)0);
  pthread_create(&thread, NULL, block, (void *)1);
#ifdef __x86_64__
  pthread_create(&thread, NULL, block, (void *)2);
#endif
  pthread_create(&thread, NULL, start_threads, NULL);
  pthread_create(&thread, NULL, signal_self, NULL);
  dprintf(1, "ready\n");
  for (char c; read(0, &c, 1) == 1;) dprintf(1, "alive\n");
}
