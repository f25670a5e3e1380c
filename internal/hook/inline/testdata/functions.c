// Calls each C function of the allocator once, with a size of its own.
#include "common.h"
#include <dlfcn.h>
#include <malloc.h>
#include <stdint.h>

#define OPTIONAL __attribute__((weak))
OPTIONAL void *mallocx(size_t, int), *rallocx(void *, size_t, int);
OPTIONAL size_t xallocx(void *, size_t, size_t, int);
OPTIONAL void sdallocx(void *, size_t, int), dallocx(void *, int);
OPTIONAL void *tc_malloc(size_t), *tc_memalign(size_t, size_t);
OPTIONAL void tc_free_sized(void *, size_t);
OPTIONAL void *mi_heap_get_default(void), *mi_zalloc_aligned(size_t, size_t);
OPTIONAL void *mi_heap_recalloc_aligned_at(void *, void *, size_t, size_t, size_t, size_t);
OPTIONAL void *mi_reallocf(void *, size_t), *mi_new_n(size_t, size_t);
OPTIONAL void mi_free_size(void *, size_t);

static volatile size_t too_much = SIZE_MAX / 2;
static void (*volatile saved_free)(void *);

static void *kept(size_t size, void *block) { return REQUIRE(block), expect(size, 1, 1), block; }
static void *freed(size_t size, void *block) { return REQUIRE(block), expect(size, 1, 0), block; }
static void *free_elsewhere(void *block) { return free(block), NULL; }

static void standard(void) {
  kept(5001, malloc(5001));
  kept(5002, calloc(2, 2501));
  kept(5003, realloc(use(NULL), 5003));
  kept(5004, memalign(16, 5004));
  kept(5005, valloc(5005));
  kept(5120, aligned_alloc(512, 5120));
  free(freed(5376, aligned_alloc(256, 5376)));
  void *block;
  REQUIRE(posix_memalign(&block, 256, 5006) == 0);
  free(freed(5006, block));
  REQUIRE(posix_memalign(&block, 3, 5007) == EINVAL);
  expect(5007, 0, 0);

  kept(500800, realloc(freed(5008, malloc(5008)), 500800));
  kept(5010, reallocarray(freed(5009, malloc(5009)), 10, 501));
  REQUIRE(!realloc(kept(5011, malloc(5011)), too_much));
  block = freed(5012, malloc(5012));
  REQUIRE(!reallocarray(use(block), too_much, 4));
  free(block);
  free(realloc(freed(5013, malloc(5013)), 0));
  saved_free(freed(5014, malloc(5014)));
  pthread_t thread;
  pthread_create(&thread, NULL, free_elsewhere, freed(5015, malloc(5015)));
  pthread_join(thread, NULL);

  errno = 0;
  REQUIRE(!use(malloc(too_much)) && errno == ENOMEM);
  errno = EDOM;
  free(use(malloc(64)));
  REQUIRE(errno == EDOM);
}

static void extensions(const char *allocator) {
  // The hook exports all of these, but must seem to have only the allocator's.
  REQUIRE(!mallocx == !strstr(allocator, "jemalloc") &&
          !mallocx == !dlsym(RTLD_DEFAULT, "sdallocx"));
  REQUIRE(!tc_malloc == !strstr(allocator, "tcmalloc"));
  REQUIRE(!mi_reallocf == !strstr(allocator, "mimalloc"));
  if (mallocx) {
    sdallocx(freed(6001, mallocx(6001, 0)), 6001, 0);
    dallocx(freed(60030, rallocx(freed(6002, malloc(6002)), 60030, 0)), 0);
    REQUIRE(xallocx(freed(6004, mallocx(6004, 0)), 6005, 0, 0) >= 6005);
    expect(6005, 1, 1);
    REQUIRE(xallocx(kept(6006, mallocx(6006, 0)), 1 << 30, 0, 0) < 1 << 30);
  }
  if (tc_malloc) {
    tc_free_sized(freed(6001, tc_malloc(6001)), 6001);
    kept(6002, tc_memalign(64, 6002));
  }
  if (mi_reallocf) {
    mi_free_size(freed(6001, mi_zalloc_aligned(6001, 128)), 6001);
    void *block = mi_heap_recalloc_aligned_at(mi_heap_get_default(), NULL, 2, 3001, 256, 24);
    REQUIRE(((uintptr_t)kept(6002, block) + 24) % 256 == 0);
    REQUIRE(!mi_reallocf(freed(6003, malloc(6003)), too_much));
    kept(6004, mi_new_n(2, 3002));
  }
}

int main(int argc, char **argv) {
  saved_free = free;
  pause_at("ready");
  standard();
  extensions(argv[1]);
  pause_at("done");
}
