// Functions that start with in_order can bear a return probe, and those with any_order cannot.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define NAMED __attribute__((noipa))
#define PRIVATE __attribute__((noipa, visibility("hidden")))

static char pool[4096], *next = pool;
ucontext_t *here, *there;
void (*callback)(void);
jmp_buf scheduler;

PRIVATE void *bump(size_t size) { return (next += size) - size; }
PRIVATE void yield(void) { swapcontext(here, there); }
PRIVATE void move_stack(void *to) {
#ifdef __x86_64__
  __asm__ volatile("mov %0, %%rsp" : : "r"(to));
#else
  __asm__ volatile("mov sp, %0" : : "r"(to));
#endif
}
NAMED void replaceable(void) {}

PRIVATE void *in_order_alone(size_t size) { return (next += size) - size; }
NAMED void *in_order_with_helpers(size_t size) { return (char *)memset(bump(size), 0, size) + 1; }
NAMED void *in_order_above_another(size_t size) { return (char *)in_order_alone(size) + 1; }

PRIVATE void *any_order_yields(size_t size) { return yield(), bump(size); }
NAMED void *any_order_above_another(size_t size) { return (char *)any_order_yields(size) + 1; }
NAMED void *any_order_by_hand(size_t size) { return move_stack(there), bump(size); }
NAMED void *any_order_calls_back(size_t size) { return callback(), bump(size); }
NAMED void *any_order_calls_replaceable(size_t size) { return replaceable(), bump(size); }
NAMED void *any_order_jumps_away(size_t size) {
  if (!size) longjmp(scheduler, 1);
  return bump(size);
}

// A known allocator is linked in, but this malloc is the program's.
NAMED void *je_malloc(size_t size) { return callback(), bump(size); }
NAMED void *malloc(size_t size) { return yield(), bump(size); }
