// The USDTs. Each is a function of its own, which leaves its arguments in registers, and its
// site is a plain nop, which the kernel emulates and never rewrites into a call.
#pragma once
#include "state.h"

#define PROBE(provider, name, operands, ...)                 \
  __asm__ volatile(                                          \
      "990: nop\n"                                           \
      ".pushsection .note.stapsdt, \"\", @note\n"            \
      ".balign 4\n"                                          \
      ".4byte 8, 992f - 991f, 3\n"                           \
      ".asciz \"stapsdt\"\n"                                 \
      "991: .8byte 990b, stapsdt_base, " #name               \
      "_semaphore\n"                                         \
      ".asciz \"" #provider "\", \"" #name "\", \"" operands \
      "\"\n"                                                 \
      "992: .balign 4\n"                                     \
      ".popsection" ::__VA_ARGS__                            \
      : "memory")

#define SEMAPHORE __attribute__((section(".probes"), used)) static volatile unsigned short
#define PROBE_FUNCTION static __attribute__((noinline)) void

__attribute__((section(".stapsdt.base"), used)) static const char stapsdt_base;

// The kernel raises these while a probe is attached, and lowers them when its owner dies.
SEMAPHORE alloc_semaphore, free_semaphore, realloc_begin_semaphore, realloc_end_semaphore;

PROBE_FUNCTION probe_alloc(word block, word size, word weight) {
  PROBE(otel_memory, alloc, "8@%0 8@%1 8@%2", "r"(block), "r"(size), "r"(weight));
}

PROBE_FUNCTION probe_free(word block) { PROBE(otel_memory, free, "8@%0", "r"(block)); }

PROBE_FUNCTION probe_realloc_begin(word old) { PROBE(allocprof, realloc_begin, "8@%0", "r"(old)); }

PROBE_FUNCTION probe_realloc_end(word block, word size, word weight) {
  PROBE(allocprof, realloc_end, "8@%0 8@%1 8@%2", "r"(block), "r"(size), "r"(weight));
}
