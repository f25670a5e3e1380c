// Leaves calls to pool.c in the way that argv[1] names, and then allocates from several depths.
#include "common.h"
#include <alloca.h>
#include <setjmp.h>

extern "C" {
extern void (*pool_interrupt)(void);
extern int pool_busy_registers;
void *pool_get(size_t), *pool_resize(void *, size_t), pool_put(void *);
}

static jmp_buf handler;
static bool by_exit;
static void *block;

static void stay() {}
static void leave() { by_exit ? pthread_exit(NULL) : longjmp(handler, 1); }

// The padding leaves what the abandoned call had on the stack as it was.
static __attribute__((noipa)) void allocate_below(size_t padding, size_t size) {
  use(alloca(padding));
  use(malloc(size)), use(calloc(1, size + 1)), use(pool_get(size + 2));
}

static void *fail(void *resizes) {
  pool_interrupt = leave;
  if (!setjmp(handler)) use(resizes ? pool_resize(block, 9000) : pool_get(9000));
  return NULL;
}

static void *go_on(void *padding) {
  pool_interrupt = stay;
  return allocate_below((size_t)padding, 5000), nullptr;
}

// A new thread gets the stack and the thread pointer of the last.
static void run(void *(*step)(void *), size_t argument) {
  pthread_t thread;
  if (!by_exit) return (void)step((void *)argument);
  REQUIRE(!pthread_create(&thread, NULL, step, (void *)argument) && !pthread_join(thread, NULL));
}

int main(int argc, char **argv) {
  by_exit = !strcmp(argv[1], "exit");
  pause_at("ready");
  int rounds = 0;
  for (size_t padding = 8; padding < 20000; padding += padding / 2, rounds++) {
    pool_busy_registers = rounds % 2;
    pool_interrupt = stay;
    block = pool_get(6000);
    run(fail, rounds % 3 == 0), run(go_on, padding);
    pool_put(block);
  }
  expect(5000, rounds, rounds), expect(5001, rounds, rounds), expect(5002, rounds, rounds);
  expect(5018, 0, 0), expect(6000, rounds, 0), expect(9000, 0, 0);
  pause_at("done");
}
