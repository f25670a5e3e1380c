// A malloc and calloc that call back their user before and after glibc's.
#include "common.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), __libc_free(void *);
void (*wrapper_interrupt)(void);

static void *interrupted(void *block) {
  if (wrapper_interrupt) wrapper_interrupt();
  return use(block);
}

void *malloc(size_t size) { return interrupted(NULL), interrupted(__libc_malloc(size)); }

void *calloc(size_t count, size_t size) {
  return interrupted(NULL), interrupted(__libc_calloc(count, size));
}

void free(void *block) {
  if (use(block)) __libc_free(use(block)), use(NULL);
}
