// record(name) writes the file `name`: the caller's registers as a return probe sees them, the
// length of its stack, the stack, and /proc/self/maps.
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

#define FRAME __attribute__((noinline, used))
// Follows a call, so that it does not become a jump.
#define STAY() __asm__ volatile("")

#ifdef __cplusplus
extern "C" {
#endif

struct registers {
  uint64_t pc, by_dwarf_number[32];
};

void record(const char *name);

#ifdef __x86_64__
enum { SP = 7 };
__asm__(
    ".pushsection .text\n.globl record\n"
    "record: sub $264, %rsp\n"
    "mov 264(%rsp), %rax; mov %rax, (%rsp)\n"
    "lea 272(%rsp), %rax; mov %rax, 64(%rsp)\n"
    "mov %rbx, 32(%rsp); mov %rbp, 56(%rsp); mov %r12, 104(%rsp)\n"
    "mov %r13, 112(%rsp); mov %r14, 120(%rsp); mov %r15, 128(%rsp)\n"
    "mov %rsp, %rsi; call write_record\n"
    "add $264, %rsp; ret\n.popsection");
#else
enum { SP = 31 };
__asm__(
    ".pushsection .text\n.globl record\n.balign 4\n"
    "record: mov x2, sp; sub sp, sp, 272\n"
    "str x30, [sp]; str x2, [sp, 256]\n"
    "stp x19, x20, [sp, 160]; stp x21, x22, [sp, 176]; stp x23, x24, [sp, 192]\n"
    "stp x25, x26, [sp, 208]; stp x27, x28, [sp, 224]; str x29, [sp, 240]\n"
    "mov x1, sp; bl write_record\n"
    "ldr x30, [sp]; add sp, sp, 272; ret\n.popsection");
#endif

FRAME void write_record(const char *name, const struct registers *registers) {
  enum { PAGE = 4096, MAX_STACK = 256 << 10 };
  int out = open(name, O_WRONLY | O_CREAT | O_TRUNC, 0600),
      maps = open("/proc/self/maps", O_RDONLY);
  uint64_t sp = registers->by_dwarf_number[SP], length = 0;
  ssize_t n;
  lseek(out, sizeof *registers + sizeof length, SEEK_SET);
  while (length < MAX_STACK &&
         (n = write(out, (char *)sp + length, PAGE - (sp + length) % PAGE)) > 0)
    length += n;
  char text[PAGE];
  while ((n = read(maps, text, sizeof text)) > 0)
    if (write(out, text, n) != n) _exit(1);
  if (pwrite(out, registers, sizeof *registers, 0) < 0) _exit(1);
  if (pwrite(out, &length, sizeof length, sizeof *registers) < 0) _exit(1);
  close(out);
  close(maps);
}

#ifdef __cplusplus
}
#endif
