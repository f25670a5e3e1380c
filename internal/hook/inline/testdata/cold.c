// Has an allocator function whose cold part, as a compiler splits one off, jumps back to its start.
#include "common.h"

__asm__(
    ".text; .p2align 4; .globl pool_get; .type pool_get, %function; pool_get:\n"
#ifdef __x86_64__
    "push %rbx; nop; 1: pop %rbx; jmp malloc@plt\n"
    ".size pool_get, . - pool_get; .zero 4096; jmp 1b\n"
#else
    "paciasp; 1: autiasp; b malloc\n"
    ".size pool_get, . - pool_get; .zero 4096; b 1b\n"
#endif
);

int main(void) { pause_at("ready"); }
