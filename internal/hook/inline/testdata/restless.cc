// Allocates, forks, throws, loads libraries, starts threads and takes signals, all at once, and
// checks its own results. Each line of input makes it prove that every thread still runs.
#include "common.h"
#include <atomic>
#include <dlfcn.h>
#include <fcntl.h>
#include <new>
#include <signal.h>
#include <stdexcept>
#include <string>
#include <sys/time.h>
#include <sys/wait.h>
#include <thread>

static void allocate() {
  static thread_local unsigned char *blocks[64];
  static thread_local size_t sizes[64], turn;
  for (int i = 0; i < 64; i++) {
    size_t size = 1 + ++turn * 2654435761 % 3000;
    if (blocks[i]) REQUIRE(blocks[i][0] == i && blocks[i][sizes[i] - 1] == i);
    if (turn % 3) free(blocks[i]), blocks[i] = nullptr;
    blocks[i] = (unsigned char *)(turn % 3 == 1 ? malloc(size) : realloc(blocks[i], size));
    memset(blocks[i], i, sizes[i] = size);
  }
}

// Keeps many registers live across any stop.
static void compute() {
  static const volatile unsigned long seed = 12345;
  auto mix = [] {
    unsigned long a = seed, b = a * 3, c = a * 5, d = a * 7, e = a * 11, f = a * 13, g = a * 17;
    double x = a;
    for (int i = 0; i < 20000; i++) {
      a += b ^ c, b -= d >> 3, c ^= e * 9, d += f < g, e += a, f ^= b, g += c, x = x * 0.5 + i;
    }
    return a + b + c + d + e + f + g + (unsigned long)x;
  };
  static const unsigned long first = mix();
  REQUIRE(mix() == first);
}

static void start_child() {
  pid_t child = fork();
  if (child == 0) _exit(use(malloc(100)) ? 7 : 1);
  int status;
  REQUIRE(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
  usleep(20000);
}

static void throw_and_catch() {
  static volatile size_t too_much = size_t(1) << 58;
  int caught = 0;
  try {
    use(new char[too_much]);
  } catch (const std::bad_alloc &) {
    caught++;
  }
  try {
    throw std::runtime_error(std::string(500, 'x'));
  } catch (const std::exception &error) {
    caught += strlen(error.what()) == 500;
  }
  REQUIRE(caught == 2);
  usleep(200);
}

static void load_library() {
  void *handle = dlopen("libresolv.so.2", RTLD_NOW);
  REQUIRE(handle && dlclose(handle) == 0);
  usleep(2000);
}

static void start_thread() {
  std::thread([] { delete[] (char *)use(new char[300]); }).join();
  usleep(500);
}

static void check_mask() {
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  REQUIRE(!sigismember(&mask, SIGTERM));
}

// Each alarm sets the next, since a periodic one would leave an emulated machine no time between.
static void set_alarm() {
  itimerval soon = {{0, 0}, {0, 1000}};
  setitimer(ITIMER_REAL, &soon, nullptr);
}

int main() {
  struct sigaction action = {};
  action.sa_handler = [](int) {
    for (volatile int i = 0; i < 20000;) i = i + 1;
    set_alarm();
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGALRM, &action, nullptr);
  set_alarm();

  static void (*const jobs[])() = {allocate, start_child, throw_and_catch, load_library,
                                   start_thread};
  constexpr int job_count = sizeof jobs / sizeof *jobs;
  static std::atomic<long> turns[job_count];
  for (int i = 0; i < job_count; i++) {
    std::thread([i] {
      for (;; turns[i]++) jobs[i](), check_mask();
    }).detach();
  }
  // The main thread is the one that injection borrows, so keep it busy too.
  fcntl(0, F_SETFL, O_NONBLOCK);
  say("ready");
  for (char c;; compute(), allocate(), check_mask(), usleep(100)) {
    long got = read(0, &c, 1);
    if (got == 0) _exit(0);
    if (got < 0) continue;
    for (auto &count : turns) {
      for (long before = count; count < before + 2;) usleep(1000);
    }
    say("alive");
  }
}
