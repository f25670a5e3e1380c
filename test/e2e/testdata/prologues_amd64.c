// Allocators whose first instructions are VEX ones. Each checks what they did, and dies if it is
// wrong. They are called through pointers, as a function that its own file calls is not diverted.
#include "expect.h"
#include <sys/mman.h>

enum { COUNT = 10 };

__attribute__((used)) static void *take(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

#define ALLOCATOR(name, prologue)                                                                \
  void *name(size_t);                                                                            \
  __asm__(".pushsection .text; .p2align 6; .globl " #name "; .type " #name ", @function\n" #name \
          ": .cfi_startproc\n" prologue                                                          \
          "\n"                                                                                   \
          "cmp $0x12345678, %rax; jne 1f; jmp take; 1: ud2\n"                                    \
          ".cfi_endproc; .size " #name ", . - " #name "; .popsection")

__asm__(".pushsection .rodata; magic: .quad 0x12345678; rotated: .quad 0x1234567800; .popsection");

ALLOCATOR(after_vzeroupper, "vzeroupper; movq $0x12345678, %rax");
ALLOCATOR(after_load, "vzeroupper; vmovq magic(%rip), %xmm0; vmovq %xmm0, %rax");
ALLOCATOR(after_rotation, "rorx $8, rotated(%rip), %rax");
// It jumps over an instruction of APX.
ALLOCATOR(with_unknown,
          "mov $0x12345678, %eax; test %eax, %eax; jne 2f; .byte 0xd5, 0x18, 0x01, 0xc8; 2:");

#define CALLER(allocator)                               \
  NAMED void calls_##allocator(void) {                  \
    void *(*volatile allocate)(size_t) = allocator;     \
    for (int i = 0; i < COUNT; i++) use(allocate(MIB)); \
  }

CALLER(after_vzeroupper)
CALLER(after_load)
CALLER(after_rotation)

int main(void) {
  stop_at("ready");
  calls_after_vzeroupper();
  calls_after_load();
  calls_after_rotation();
  void *(*volatile allocate)(size_t) = with_unknown;
  use(allocate(MIB));
  stop_at("done");
}
