// A program with a pool of its own, a malloc that wraps libc's, and OpenTelemetry's heap USDTs.
#include "expect.h"

void *__libc_malloc(size_t);
NAMED void *malloc(size_t size) { return use(__libc_malloc(size)); }
void __libc_free(void *);
NAMED void free(void *block) { __libc_free(block); }

static char pool[MIB], *next = pool;
NAMED void *pool_get(int kind, size_t size) { return (next += size) - size; }
NAMED void pool_put(void *block) { use(block); }

#ifdef USDTS
#define USDT(name, operands, ...)                                                 \
  __asm__ volatile(                                                               \
      "990: nop\n.pushsection .note.stapsdt,\"?\",\"note\"\n.balign 4\n"          \
      ".4byte 992f-991f, 994f-993f, 3\n991: .asciz \"stapsdt\"\n992: .balign 4\n" \
      "993: .8byte 990b, 0, 0\n.asciz \"otel_memory\", \"" name "\", \"" operands \
      "\"\n994: .balign 4\n.popsection" ::__VA_ARGS__)
NAMED void sampled_by_itself(long address) {
  USDT("alloc", "8@%0 8@%1 8@%2", "r"(address), "r"(100L), "r"(700L));
#ifndef NO_FREE
  if (address % 32) USDT("free", "8@%0", "r"(address));
#endif
}
#endif

NAMED void wrapped(void) { use(malloc(640)); }
NAMED void pooled(int keep) {
  void *block = use(pool_get(1, 320));
  if (!keep) pool_put(block);
}

int main(void) {
  stop_at("ready");
  for (int i = 0; i < 10; i++) {
    wrapped(), pooled(i % 2);
#ifdef USDTS
    sampled_by_itself(4096 + 16 * i);
#endif
  }
#ifdef USDTS
  expect("sampled_by_itself", 100, 70, 35);
#else
  expect("wrapped", 640, 10, 10);
  expect("pooled", 320, 10, 5);
#endif
  stop_at("done");
}
