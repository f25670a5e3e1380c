// Leaves a call to pool.c by longjmp, unmaps the stack that it ran on, and then allocates at the
// top of another stack directly below.
#include "common.h"
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

extern void (*pool_interrupt)(void);
void *pool_get(size_t);

enum { STACK_BYTES = 64 << 10 };
static jmp_buf handler;
static ucontext_t caller;

static void escape(void) { longjmp(handler, 1); }
static void call_pool(void) { use(pool_get(9000)); }
static void allocate_block(void) { use(calloc(1, 5000)); }

static void run_on_stack(char *start, size_t size, void (*function)(void)) {
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = (stack_t){.ss_sp = start, .ss_size = size}, fiber.uc_link = &caller;
  makecontext(&fiber, function, 0);
  swapcontext(&caller, &fiber);
}

int main(void) {
  static int rounds;
  pause_at("ready");
  pool_interrupt = escape;
  // In some of the rounds, the abandoned frame lies just above the end of the lower stack.
  for (; rounds < 16; rounds++) {
    static char *stacks;
    stacks =
        mmap(NULL, 2 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!setjmp(handler)) run_on_stack(stacks, STACK_BYTES + 128 * (rounds + 1), call_pool);
    REQUIRE(!munmap(stacks + STACK_BYTES, STACK_BYTES));
    run_on_stack(stacks, STACK_BYTES, allocate_block);
  }
  expect(5000, rounds, rounds);
  pause_at("done");
}
