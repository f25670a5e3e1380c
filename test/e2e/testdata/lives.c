// lives SCENE [ARGUMENT]: the ways in which a process changes under a profiler.
#include "expect.h"
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

NAMED void *in_parent(void) { return use(malloc(MIB)); }
NAMED void in_child(void) { use(malloc(2 * MIB)); }
NAMED void before_exec(void) { use(malloc(3 * MIB)); }
NAMED void steady(void) { use(malloc(4 * MIB)); }
NAMED void from_loaded(void *(*allocate)(size_t)) { use(allocate(5 * MIB)); }

// The child waits, so that even a probe that must be attached to it is in time.
static void family(void) {
  void *block = in_parent();
  if (!fork()) {
    stop_at("forked");
    free(block), in_child();
    _exit(0);
  }
  wait(NULL);
  expect("in_parent", MIB, 1, 1);
  expect("in_child", 2 * MIB, 1, 1);
}

// A child that borrows its parent's memory for a while, and never execs.
static void lend_memory(void) {
  if (!vfork()) stop_at("forked"), _exit(0);
  wait(NULL);
  stop_at("reaped");
}

static void *work_steadily(void *unused) {
  steady();
  expect("steady", 4 * MIB, 1, 1);
  return NULL;
}

// A child that comes and goes makes the kernel reconsider every breakpoint on the file.
static void *outlive_main(void *main_thread) {
  pthread_join((pthread_t)main_thread, NULL);
  stop_at("orphaned");
  if (!fork()) stop_at("forked"), _exit(0);
  wait(NULL);
  stop_at("reaped");
  work_steadily(NULL);
  stop_at("done");
  exit(0);
}

static void load_allocator(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  if (!library) exit(1);
  stop_at("loaded");
  from_loaded(dlsym(library, "malloc"));
  expect("from_loaded", 5 * MIB, 1, 1);
}

// Code that is generated at run time, keeps a frame pointer, and calls its argument.
static void generate_code(const char *map_path) {
#if defined(__x86_64__)
  static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
#else
  static const unsigned code[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0000, 0xa8c17bfd, 0xd65f03c0};
#endif
  char *page =
      mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  __builtin___clear_cache(memcpy(page, code, sizeof code), page + sizeof code);
  FILE *map = fopen(map_path, "w");
  fprintf(map, "%lx %zx compiled_just_in_time\n", (unsigned long)page, sizeof code);
  fclose(map);
  ((void (*)(void (*)(void)))page)(steady);
  expect("compiled_just_in_time", 4 * MIB, 1, 1);
}

int main(int argc, char **argv) {
  const char *scene = argv[1];
  if (!strcmp(scene, "after-exec")) {
    steady();
    expect("before_exec", 3 * MIB, 1, 0);
    expect("steady", 4 * MIB, 1, 1);
    stop_at("done");
    return 0;
  }
  stop_at("ready");
  pthread_t thread;
  if (!strcmp(scene, "steady")) work_steadily(NULL);
  if (!strcmp(scene, "vfork")) lend_memory(), work_steadily(NULL);
  if (!strcmp(scene, "unshare") && !unshare(CLONE_NEWNET)) {
    free(in_parent()), stop_at("moved"), work_steadily(NULL);
  }
  if (!strcmp(scene, "family")) family();
  if (!strcmp(scene, "exec")) before_exec(), execl(argv[0], argv[0], "after-exec", NULL);
  if (!strcmp(scene, "load")) load_allocator(argv[2]);
  if (!strcmp(scene, "jit")) generate_code(argv[2]);
  if (!strcmp(scene, "crash")) steady(), raise(atoi(argv[2]));
  if (!strcmp(scene, "orphan")) {
    pthread_create(&thread, NULL, outlive_main, (void *)pthread_self());
    pthread_exit(NULL);
  }
  stop_at("done");
}
