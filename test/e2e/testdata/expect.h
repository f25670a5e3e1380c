// For programs that know what they allocate. Each stops at "ready" and at "done" until it reads a
// line, or the end of its input.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

// A function that keeps its own name and frame.
#define NAMED __attribute__((noipa))

// Makes a block look used, and the call that made it no tail call.
static inline __attribute__((always_inline)) void *use(void *block) {
  __asm__ volatile("" : "+r"(block) : : "memory");
  return block;
}

static inline void stop_at(const char *word) {
  dprintf(STDOUT_FILENO, "%s\n", word);
  for (char c = 0; c != '\n' && read(STDIN_FILENO, &c, 1) == 1;) {
  }
}

static inline void expect(const char *site, size_t size, long made, long kept) {
  dprintf(STDOUT_FILENO, "expect %s %zu %ld %ld\n", site, size, made, kept);
}

static inline double now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}
