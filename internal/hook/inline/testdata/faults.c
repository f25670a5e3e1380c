// Does to its ring what argv[1] names, and then allocates 100 blocks of 5001 bytes and frees 60.
#include "common.h"
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { THREADS = 32, EACH = 3125 };

static pthread_barrier_t barrier;
static volatile long handled;

static void *burst(void *unused) {
  prctl(PR_SET_NAME, "worker");
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < EACH; i++) free(use(malloc(600001)));
  return NULL;
}

static void run_burst(void) {
  pthread_t threads[THREADS];
  pthread_barrier_init(&barrier, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, burst, NULL);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

// The allocator is never inside itself here for long, and has a cache for each size that needs no
// lock.
static void allocate_in_handler(int signal) { free(use(malloc(300))), handled++; }

static void run_signals(void) {
  free(use(malloc(300))), free(use(malloc(200)));
  signal(SIGALRM, allocate_in_handler);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
  long pairs = 1;
  for (; handled < 200; pairs++) free(use(malloc(200)));
  signal(SIGALRM, SIG_IGN);
  expect(200, pairs, 0), expect(300, handled + 1, 0);
}

static void stay(int signal) {
  for (handled++;;) pause();
}

static void *allocate_for_ever(void *unused) {
  free(use(malloc(200)));
  for (pthread_barrier_wait(&barrier);;) free(use(malloc(200)));
  return NULL;
}

// Most of such a thread's time is spent inside a record.
static void strand_writers(void) {
  signal(SIGUSR1, stay);
  pthread_barrier_init(&barrier, NULL, 2);
  for (int i = 0; i < 20; i++) {
    pthread_t thread;
    pthread_create(&thread, NULL, allocate_for_ever, NULL);
    pthread_barrier_wait(&barrier), usleep(100), pthread_kill(thread, SIGUSR1);
    while (handled == i) usleep(100);
  }
}

static void scribble(unsigned seed) {
  char line[256];
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps) && !strstr(line, "allocprof-ring")) {
  }
  unsigned *ring = (unsigned *)strtoul(line, NULL, 16);
  srand(seed);
  for (int i = 0; i < 32 << 10; i++) {
    if (i < 4 || i >= 8) ring[i] = rand();  // all but what would make it give the ring up
  }
}

int main(int argc, char **argv) {
  const char *fault = argv[1];
  pause_at("ready");
  if (!strcmp(fault, "burst")) run_burst();
  if (!strcmp(fault, "signals")) run_signals();
  if (!strcmp(fault, "stranded")) strand_writers();
  if (!strcmp(fault, "scribble")) scribble(atoi(argv[2]));
  if (!strcmp(fault, "close")) use(malloc(1)), REQUIRE(!syscall(SYS_close_range, 3, ~0U, 0));
  if (!strcmp(fault, "user")) REQUIRE(!chroot("/proc/self/fdinfo") && !setuid(65534));
  if (!strcmp(fault, "network")) REQUIRE(!unshare(CLONE_NEWNET));
  if (!strcmp(fault, "isolated")) REQUIRE(!unshare(CLONE_NEWNET) && !chroot("/proc/self/fdinfo"));
  for (int i = 0; i < 100; i++) {
    void *block = use(malloc(5001));
    if (i < 60) free(block);
  }
  expect(5001, 100, 40);
  pause_at("done");
}
