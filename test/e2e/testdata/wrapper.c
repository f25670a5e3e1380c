// A library to preload, which only forwards, as a leak checker's does.
#include "expect.h"
#include <dlfcn.h>

void *malloc(size_t size) {
  static void *(*next)(size_t);
  if (!next) next = dlsym(RTLD_NEXT, "malloc");
  return use(next(size));
}

void free(void *block) {
  static void (*next)(void *);
  if (!next) next = dlsym(RTLD_NEXT, "free");
  next(block);
}
