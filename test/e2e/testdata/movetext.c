// A program with a linked-in allocator that replaces its own text with a copy, in the way that
// argv[1] names. It must be linked statically.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, BLOCK = 1 << 20, HUGE_PAGE = 2 << 20 };
enum {
  RW = PROT_READ | PROT_WRITE,
  RX = PROT_READ | PROT_EXEC,
  ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS
};

// The pages around malloc and free. The functions of this file lie before them.
static char *text;
static size_t size;

static inline __attribute__((always_inline)) long call_kernel(long number, long a, long b, long c,
                                                              long d, long e) {
#ifdef __x86_64__
  register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = 0;
  asm volatile("syscall"
               : "+a"(number)
               : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
               : "rcx", "r11", "memory");
  return number;
#else
  register long x0 asm("x0") = a, x1 asm("x1") = b, x2 asm("x2") = c, x3 asm("x3") = d;
  register long x4 asm("x4") = e, x5 asm("x5") = 0, x8 asm("x8") = number;
  asm volatile("svc 0"
               : "+r"(x0)
               : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8)
               : "memory");
  return x0;
#endif
}

static void refill_text(const volatile char *copy, int protection) {
  if (call_kernel(SYS_mmap, (long)text, size, protection, ANONYMOUS | MAP_FIXED, -1) < 0)
    __builtin_trap();
  for (size_t i = 0; i < size; i++) text[i] = copy[i];
  if (protection == RW) call_kernel(SYS_mprotect, (long)text, size, RX, 0, 0);
}

// Replaces all the text, which must be aligned to a huge page and have that page to itself.
static void move_text_to_huge_page(int to_file) {
  extern char etext[];
  char *start = (char *)((size_t)malloc & -HUGE_PAGE);
  int file = to_file ? memfd_create("text", MFD_HUGETLB) : -1;
  char *copy = mmap(NULL, HUGE_PAGE, RW, MAP_HUGETLB | (to_file ? MAP_SHARED : ANONYMOUS), file, 0);
  memcpy(copy, start, etext - start);
  if (to_file) {
    if (mmap(start, HUGE_PAGE, RX, MAP_PRIVATE | MAP_FIXED, file, 0) != start) abort();
  } else {
    mprotect(copy, HUGE_PAGE, RX);
    if (mremap(copy, HUGE_PAGE, HUGE_PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, start) != start) abort();
  }
}

static void move_text(const char *method) {
  if (!strncmp(method, "huge_", 5)) return move_text_to_huge_page(!strcmp(method, "huge_file"));
  char *copy = mmap(NULL, size, RW, ANONYMOUS, -1, 0);
  memcpy(copy, text, size);
  if (!strcmp(method, "mremap")) {
    mprotect(copy, size, RX);
    if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, text) != text) abort();
  } else if (!strcmp(method, "file")) {
    int file = memfd_create("text", 0);
    if (write(file, copy, size) != size ||
        mmap(text, size, RX, MAP_SHARED | MAP_FIXED, file, 0) != text)
      abort();
  } else if (!strcmp(method, "writable")) {
    refill_text(copy, RW | PROT_EXEC);
  } else {
    if (!strcmp(method, "munmap")) call_kernel(SYS_munmap, (long)text, size, 0, 0, 0);
    refill_text(copy, RW);
  }
}

static __attribute__((noinline)) void *allocate_block(void) {
  void *volatile block = malloc(BLOCK);
  return block;
}

static void expect_success(pid_t child) {
  int status;
  if (waitpid(child, &status, 0) != child || status != 0) abort();
}

static void await_line(const char *word) {
  char newline;
  dprintf(1, "%s\n", word);
  if (read(0, &newline, 1) != 1) abort();
}

int main(int argc, char **argv) {
  text = (char *)(((size_t)malloc - 4 * PAGE) & -PAGE);
  size = 8 * PAGE;
  await_line("ready");
  void *block = allocate_block();
  if (!strcmp(argv[1], "child")) {
    pid_t child = fork();
    if (child == 0) move_text("mmap");
    free(block);
    if (child == 0) _exit(0);
    expect_success(child);
  } else {
    move_text(argv[1]);
    free(block);
  }
  pid_t child = fork();
  free(allocate_block());
  if (child == 0) _exit(0);
  expect_success(child);
  await_line("moved");
  free(allocate_block());
  await_line("done");
}
