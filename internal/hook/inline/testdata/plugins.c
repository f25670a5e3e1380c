// A C program that loads the C++ library, and then jemalloc, outside the global scope.
#include "common.h"
#include <dlfcn.h>

static void *find(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  REQUIRE(handle && dlsym(handle, name));
  return dlsym(handle, name);
}

int main(int argc, char **argv) {
  pause_at("ready");
  // This form calls the plain operator new by name.
  void *(*nothrow_new)(size_t, void *) = find(argv[1], "_ZnamRKSt9nothrow_t");
  void *(*mallocx)(size_t, int) = find(argv[2], "mallocx");
  void (*dallocx)(void *, int) = find(argv[2], "dallocx");
  pause_at("loaded");
  REQUIRE(nothrow_new(5001, NULL) && mallocx(5002, 0));
  dallocx(mallocx(5003, 0), 0);
  expect(5001, 1, 1), expect(5002, 1, 1), expect(5003, 1, 0);
  pause_at("done");
}
