// Waits in a signal handler that will return into the first instructions of an allocator function.
#include "common.h"
#include <signal.h>
#include <sys/mman.h>

// Reads *gate, and then is malloc.
void *pool_get(size_t size, const int *gate);
__asm__(
    ".text; .p2align 4; .globl pool_get; .type pool_get, %function; pool_get:\n"
#ifdef __x86_64__
    "push %rbx; nop; mov (%rsi), %eax; pop %rbx; jmp malloc@plt\n"
#else
    "paciasp; ldr w2, [x1]; autiasp; b malloc\n"
#endif
    ".size pool_get, . - pool_get");

static int *gate;

static void open_gate(int signal) {
  pause_at("ready");
  mprotect(gate, sizeof *gate, PROT_READ);
}

int main(void) {
  gate = mmap(NULL, sizeof *gate, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  struct sigaction once = {.sa_handler = open_gate, .sa_flags = SA_RESETHAND};
  sigaction(SIGSEGV, &once, NULL);
  void *(*volatile get)(size_t, const int *) = pool_get;
  REQUIRE(get(5001, gate) && get(5002, gate));
  expect(5001, 1, 1), expect(5002, 1, 1);
  pause_at("done");
}
