// What the test programs share. Each builds a heap, prints "ready" and waits for a line.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))
#define KIB 1024UL
#define MIB (1024 * KIB)

static inline void *opaque(void *p) {
  __asm__ volatile("" : "+r"(p) : : "memory");
  return p;
}

// Overwrites the pointers that returned functions left on the stack and in registers.
static NOINLINE __attribute__((unused, zero_call_used_regs("all"))) void forget(void) {
  char area[32 * KIB];
  memset(opaque(area), 0, sizeof area);
  opaque(area);
}

static inline void checkpoint(const char *word) {
  dprintf(1, "%s\n", word);
  forget();
  char c;
  while (read(0, &c, 1) == 1 && c != '\n') {
  }
}
