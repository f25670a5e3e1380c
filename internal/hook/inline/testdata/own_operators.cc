// A program with its own malloc, and its own operator new, which puts a header before each block.
#include "common.h"

extern "C" void *__libc_malloc(size_t), __libc_free(void *);
extern "C" __attribute__((noipa)) void *malloc(size_t size) { return use(__libc_malloc(size)); }
extern "C" __attribute__((noipa)) void free(void *block) { __libc_free(use(block)), use(NULL); }

enum { HEADER = 16, MAGIC = 0x5a };

__attribute__((noipa)) void *operator new(size_t size) {
  return static_cast<char *>(memset(malloc(size + HEADER), MAGIC, HEADER)) + HEADER;
}

__attribute__((noipa)) void operator delete(void *block) noexcept {
  char *header = static_cast<char *>(block) - HEADER;
  REQUIRE(header[0] == MAGIC);
  free(header);
}

// Small enough for its caller to count on the registers that it leaves alone.
extern "C" __attribute__((noinline, noclone)) void *pool_get(size_t size) {
  static char pool[64];
  return use(pool + size % sizeof pool);
}

int main() {
  pause_at("ready");
  for (int i = 0; i < 10; i++) operator delete(operator new(7001)), use(pool_get(i));
  expect(7001 + HEADER, 10, 0);
  pause_at("done");
}
