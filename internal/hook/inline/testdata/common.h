// A test program tells its allocations apart by their sizes, and prints what a profiler should see.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(holds) \
  ((holds) ? (void)0   \
           : (dprintf(2, "line %d: not %s (errno %d)\n", __LINE__, #holds, errno), _exit(1)))

// Keeps an allocation from being optimised away.
static inline void *use(void *block) {
  __asm__ volatile("" : "+r"(block) : : "memory");
  return block;
}

static inline void say(const char *word) {
  char line[32];
  size_t length = strlen(word);
  memcpy(line, word, length), line[length] = '\n';
  REQUIRE(write(1, line, length + 1) > 0);
}

// Returns 0 at the end of the input.
static inline int pause_at(const char *word) {
  say(word);
  char c;
  return read(0, &c, 1) == 1;
}

static inline void expect(size_t size, long made, long live) {
  dprintf(1, "expect %zu %ld %ld\n", size, made, live);
}

static inline double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}
