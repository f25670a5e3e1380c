// An allocator on top of malloc that calls back its user in the middle of each call.
#include "common.h"

void (*pool_interrupt)(void);
int pool_busy_registers;

// Makes the compiler save every callee-saved register, as a large function does.
#ifdef __x86_64__
#define TAKE_REGISTERS() __asm__ volatile("xor %%r15d, %%r15d" ::: "r12", "r13", "r14", "r15")
#else
#define TAKE_REGISTERS() __asm__ volatile("mov x28, 0" ::: "x27", "x28")
#endif

static __attribute__((noipa)) void *get_with_registers(size_t size) {
  TAKE_REGISTERS();
  return use(malloc(size));
}

void *pool_get(size_t size) {
  pool_interrupt();
  return use(pool_busy_registers ? get_with_registers(size + 16) : malloc(size + 16));
}

void *pool_resize(void *block, size_t size) {
  pool_interrupt();
  block = realloc(block, size + 16);
  if (pool_busy_registers) pool_interrupt();
  return use(block);
}

void pool_put(void *block) {
  if (use(block)) free(use(block)), use(NULL);
}
