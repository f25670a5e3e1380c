// Records one stack of each kind, in the current folder.
#define _GNU_SOURCE
#include <alloca.h>
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "record.h"

#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

static const char *volatile scene;
static volatile int unknown_size = 100;

FRAME void leaf(void) {
  record(scene);
  STAY();
}

FRAME void recurse(int depth) {
  depth ? recurse(depth - 1) : leaf();
  STAY();
}

FRAME void large_frame(void) {
  char buffer[20000];
  KEEP(buffer);
  leaf();
  STAY();
}

FRAME void with_alloca(void) {
  KEEP(alloca(unknown_size));
  large_frame();
  STAY();
}

// On x86-64 GCC describes this frame with expressions.
FRAME void realigned(void) {
  _Alignas(128) char aligned[128];
  KEEP(aligned);
  KEEP(alloca(unknown_size));
  with_alloca();
  STAY();
}

FRAME int compare(const void *a, const void *b) {
  leaf();
  return 0;
}

FRAME void sort(void) {
  int numbers[] = {1, 2, 3};
  qsort(numbers, 3, sizeof *numbers, compare);
  STAY();
}

// A bump allocator takes the C library's place, to show the stacks on which the library allocates.
static volatile int record_malloc;

FRAME void *malloc(size_t size) {
  static _Alignas(16) char heap[1 << 20];
  static size_t used;
  if (record_malloc) record_malloc = 0, record(scene);
  return heap + __atomic_fetch_add(&used, (size + 15) & ~15, __ATOMIC_RELAXED);
}
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) {
  return old ? memmove(malloc(size), old, size) : malloc(size);
}
void free(void *block) {}

FRAME ssize_t sink(void *cookie, const char *data, size_t size) {
  leaf();
  return size;
}

FRAME void use_libc(void) {
  scene = "strdup", record_malloc = 1;
  KEEP(strdup("text"));
  scene = "fopen", record_malloc = 1;
  KEEP(fopen("/dev/null", "r"));
  scene = "printf";
  FILE *stream = fopencookie(0, "w", (cookie_io_functions_t){.write = sink});
  setvbuf(stream, 0, _IONBF, 0);
  fprintf(stream, "%20000.3f", 1.5);
  STAY();
}

FRAME void *thread(void *unused) {
  leaf();
  return 0;
}

static sigjmp_buf recovery;

FRAME void handler(int number) {
  leaf();
  if (number == SIGSEGV) siglongjmp(recovery, 1);
}

// Faults on its first instruction: one byte back is another function.
FRAME int fault(volatile int *pointer) { return *pointer; }

// The vDSO's trampoline has no tables either, but that of qemu-user is not even in a file.
#if defined(__aarch64__) && defined(__GLIBC__)
void restorer(void);
__asm__(".pushsection .text\n.globl restorer\nnop\nrestorer: mov x8, 139; svc 0\n.popsection");
enum { WITH_RESTORER = 0x04000000 };
#else
#define restorer 0
enum { WITH_RESTORER };
#endif

FRAME void signals(void) {
  struct sigaction action = {
      .sa_handler = handler, .sa_flags = WITH_RESTORER, .sa_restorer = restorer};
  sigaction(SIGUSR1, &action, 0);
  sigaction(SIGSEGV, &action, 0);
  scene = "signal";
  raise(SIGUSR1);
  scene = "fault";
  if (!sigsetjmp(recovery, 1)) unknown_size = fault((int *)(long)unknown_size);

  static char other_stack[64 << 10];
  sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, 0);
  action.sa_flags |= SA_ONSTACK;
  sigaction(SIGUSR1, &action, 0);
  scene = "sigaltstack";
  raise(SIGUSR1);
  STAY();
}

// Calls its argument, from a frame that has a frame pointer.
#ifdef __x86_64__
static const char jit_code[] = "\x55\x48\x89\xe5\x48\x83\xec\x20\xff\xd7\xc9\xc3";
#else
static const uint32_t jit_code[] = {0xa9bd7bfd, 0x910003fd, 0xd63f0000, 0xa8c37bfd, 0xd65f03c0};
#endif

FRAME void enter_jit(void) {
  char *code =
      mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef __aarch64__
  KEEP(__builtin_frame_address(0));  // only a frame record leads back from JIT code
#endif
  memcpy(code, jit_code, sizeof jit_code);
  __builtin___clear_cache(code, code + sizeof jit_code);
  ((void (*)(void (*)(void)))code)(leaf);
  STAY();
}

FRAME void coroutine(void) {
#ifdef __GLIBC__
  static char stack[64 << 10];
  ucontext_t here, there;
  getcontext(&there);
  there.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack}, there.uc_link = &here;
  makecontext(&there, leaf, 0);
  swapcontext(&here, &there);
#endif
}

FRAME void load_plugin(const char *path) {
#ifndef STATIC
  scene = "dlopen", record_malloc = 1;
  void (*plugin)(void (*)(void)) = dlsym(dlopen(path, RTLD_NOW), "plugin");
  scene = "plugin", record_malloc = 0;
  plugin(leaf);
  STAY();
#endif
}

FRAME __attribute__((constructor)) void constructor(void) {
  scene = "constructor";
  leaf();
  STAY();
}

FRAME __attribute__((noreturn)) void quit(void) {
  atexit(leaf);
  exit(0);
}

int main(int argc, char **argv) {
  scene = "depth30", recurse(24);
  scene = "deep", recurse(400);
  scene = "too-deep", recurse(600);
  scene = "frames", realigned();
  scene = "qsort", sort();
  use_libc();
  pthread_t id;
  scene = "thread", pthread_create(&id, 0, thread, 0), pthread_join(id, 0);
  signals();
  scene = "jit", enter_jit();
  scene = "makecontext", coroutine();
  load_plugin(argv[1]);
  scene = "exit", quit();
}
