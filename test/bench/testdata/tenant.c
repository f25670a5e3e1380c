// A process on a benchmark's host. It measures what hooks cost it, from its own CPU time.
//
//   tenant quiet|hot     allocates seldom, or in 400 bursts a second, until SIGTERM
//   tenant sudden        is quiet until SIGUSR1, and then hot
//   tenant brief         lives for 50 ms, or one time in four for 2 s
//   tenant forking       starts a child each second, with a name of its own; a few are killed
//   tenant leaky         is hot, and leaks 1.5 MiB a second
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { QUIET_PAIRS = 4, HOT_PAIRS = 250, KEPT_BLOCKS = 8, SPAN_SLOTS = 1000 };
static const double span = 10;

static volatile sig_atomic_t hot, stopped;
static double bare_pair, slots[SPAN_SLOTS], in_span, worst;
static long last_slot;
static int leaky;

static void on_signal(int number) { *(number == SIGUSR1 ? &hot : &stopped) = 1; }

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static double time_pairs(int pairs) {
  double start = seconds(CLOCK_THREAD_CPUTIME_ID);
  for (int i = 0; i < pairs; i++) free(malloc(64));
  return seconds(CLOCK_THREAD_CPUTIME_ID) - start;
}

static void charge(double cost) {
  long slot = seconds(CLOCK_MONOTONIC) * SPAN_SLOTS / span;
  for (last_slot = last_slot ?: slot; last_slot < slot;) {
    in_span -= slots[++last_slot % SPAN_SLOTS];
    slots[last_slot % SPAN_SLOTS] = 0;
  }
  slots[slot % SPAN_SLOTS] += cost;
  if ((in_span += cost) > worst) worst = in_span;
}

// Keeps a heap that is sampled now and then, and neither grows nor is touched.
static void renew_buffer(void) {
  static void *kept[KEPT_BLOCKS];
  double start = seconds(CLOCK_THREAD_CPUTIME_ID);
  void **block = &kept[random() % KEPT_BLOCKS];
  free(*block);
  *block = malloc(random() % (120 << 10));
  charge(seconds(CLOCK_THREAD_CPUTIME_ID) - start);
}

__attribute__((noipa)) static void leak(void) {
  void *volatile block = memset(malloc(4000), 1, 4000);
  (void)block;
}

static void serve(double lifetime, int pause_us) {
  for (double end = seconds(CLOCK_MONOTONIC) + lifetime;
       !stopped && seconds(CLOCK_MONOTONIC) < end;) {
    int pairs = hot ? HOT_PAIRS : QUIET_PAIRS;
    charge(time_pairs(pairs) - pairs * bare_pair);
    if (!hot) renew_buffer();
    if (leaky) leak();
    usleep(hot ? 2500 : random() % (2 * pause_us));
  }
}

static void fork_jobs(void) {
  signal(SIGCHLD, SIG_IGN);
  for (int job = 0; !stopped; job++, sleep(1)) {
    if (fork() != 0) continue;
    char name[16];
    snprintf(name, sizeof name, "job-%d", job);
    prctl(PR_SET_NAME, name);
    srandom(job);
    serve(1.5, 50000);
    if (job % 10 == 0) raise(SIGKILL);
    _exit(0);
  }
}

int main(int argc, char **argv) {
  const char *kind = argv[1];
  signal(SIGUSR1, on_signal);
  signal(SIGTERM, on_signal);
  srandom(getpid());
  // The least of several, so that a probe or a cold cache here never makes the cost read low.
  bare_pair = 1;
  for (int i = 0; i < 8; i++) {
    double pair = time_pairs(HOT_PAIRS) / HOT_PAIRS;
    bare_pair = pair < bare_pair ? pair : bare_pair;
  }
  leaky = !strcmp(kind, "leaky");
  hot = leaky || !strcmp(kind, "hot");
  if (!strcmp(kind, "forking"))
    fork_jobs();
  else if (!strcmp(kind, "brief"))
    serve(random() % 4 ? 0.05 : 2, 50000);
  else
    serve(1e9, 1000000);
  char name[16] = "";
  prctl(PR_GET_NAME, name);
  dprintf(open("/costs", O_WRONLY | O_APPEND | O_CREAT, 0644), "%s %g\n", name, worst / span);
}
