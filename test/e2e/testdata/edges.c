// The calls that other profilers miscount: nested, failed, moved, and freed elsewhere.
#include "expect.h"
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

enum { TIMES = 20 };
static volatile size_t too_much = PTRDIFF_MAX / 2;
static void *volatile nothing;

#define SITE(name, call) \
  NAMED void *name(void *old) { return use(call); }
SITE(plain, malloc(72))
SITE(zeroed, calloc(9, 11))
SITE(empty, malloc(0))
SITE(from_nothing, realloc(nothing, 136))
SITE(barely_aligned, memalign(8, 152))
SITE(aligned, aligned_alloc(128, 384))
SITE(through_libc, strndup("0123456789", 6))
SITE(to_be_moved, malloc(24))
SITE(moved, realloc(old, 500000))
SITE(to_be_shrunk, malloc(4000))
SITE(shrunk, realloc(old, 3000))
SITE(to_stay, malloc(88))
SITE(refused_growth, realloc(old, too_much))
SITE(refused, malloc(too_much))
SITE(overflowing, calloc(too_much, 64))
SITE(for_another_thread, malloc(168))

NAMED void through_pointer(size_t alignment) {
  void *block;
  if (!posix_memalign(&block, alignment, 200)) use(block);
}
NAMED void misaligned(void) { through_pointer(3), use(NULL); }
NAMED void well_aligned(void) { through_pointer(8), through_pointer(512), use(NULL); }

// One call site that reaches two functions must not pass for a jump from one to the other.
NAMED void *either(void *old, int first) { return first ? realloc(old, 264) : malloc(264); }
NAMED void alternating(void) {
  for (volatile int i = 0; i < 4; i++) use(either(nothing, i % 2));
}

static void *dispose(void *block) {
  free(block);
  return NULL;
}

int main(void) {
  stop_at("ready");
  for (int i = 0; i < TIMES; i++) {
    plain(0), zeroed(0), empty(0), from_nothing(0), barely_aligned(0), aligned(0), through_libc(0);
    moved(to_be_moved(0)), shrunk(to_be_shrunk(0)), refused_growth(to_stay(0));
    refused(0), overflowing(0), misaligned(), well_aligned(), alternating();
    pthread_t thread;
    pthread_create(&thread, NULL, dispose, for_another_thread(0));
    pthread_join(thread, NULL);
  }
  const struct {
    const char *site;
    int size, made, kept;
  } sites[] = {
      {"plain", 72, 1, 1},
      {"zeroed", 99, 1, 1},
      {"empty", 0, 1, 1},
      {"from_nothing", 136, 1, 1},
      {"barely_aligned", 152, 1, 1},
      {"aligned", 384, 1, 1},
      {"through_libc", 7, 1, 1},
      {"to_be_moved", 24, 1, 0},
      {"moved", 500000, 1, 1},
      {"to_be_shrunk", 4000, 1, 0},
      {"shrunk", 3000, 1, 1},
      {"to_stay", 88, 1, 1},
      {"refused_growth", 1, 0, 0},
      {"refused", 1, 0, 0},
      {"overflowing", 1, 0, 0},
      {"misaligned", 1, 0, 0},
      {"well_aligned", 200, 2, 2},
      {"alternating", 264, 4, 4},
      {"for_another_thread", 168, 1, 0},
  };
  for (size_t i = 0; i < sizeof sites / sizeof *sites; i++)
    expect(sites[i].site, sites[i].size, sites[i].made * TIMES, sites[i].kept * TIMES);
  stop_at("done");
}
