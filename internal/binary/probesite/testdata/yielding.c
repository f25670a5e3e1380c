// A known allocator's function that was changed to switch fibers, in the way that YIELD names.
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define PRIVATE __attribute__((noipa, visibility("hidden")))

static char pool[4096], *next = pool;
ucontext_t *current, *scheduler;

void yield_in_library(void);
PRIVATE void yield_by_context(void) { swapcontext(current, scheduler); }

PRIVATE void yield_in_assembly(void);
asm(".text; .type yield_in_assembly, %function; yield_in_assembly:\n"
#ifdef __x86_64__
    "mov %rdi, %rsp\n"
#else
    "mov sp, x0\n"
#endif
    "ret; .size yield_in_assembly, . - yield_in_assembly");

PRIVATE void never_yield(void) {
  char name[getpid()];
  gethostname(name, sizeof name);
}

PRIVATE void wait_for_lock(void) {
  YIELD();
  next++;
}

void *je_malloc(size_t size) {
  wait_for_lock();
  return (next += size) - size;
}

void je_free(void *block) { next = block; }
