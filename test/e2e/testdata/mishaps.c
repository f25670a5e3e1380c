// mishaps SCENE [ARGUMENT]: moments at which a profiler could lose track of a process.
#include "expect.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

NAMED void steady(void) { use(malloc(MIB)); }

static void work_steadily(void) {
  stop_at("settled");
  steady();
  expect("steady", MIB, 1, 1);
}

// Frees more blocks than an unread ring has room to tell of, and exits.
static void free_all(void) {
  enum { BLOCKS = 40000 };
  static void *blocks[BLOCKS];
  for (int i = 0; i < BLOCKS; i++) {
    if (i % 500 == 0) usleep(5000);
    blocks[i] = use(malloc(4096));
  }
  stop_at("grown");
  // Large blocks are spared by thinning, so these fill the ring.
  for (int i = 0; i < BLOCKS; i++) free(use(malloc(128 * MIB)));
  for (int i = 0; i < BLOCKS; i++) free(blocks[i]);
  puts("freed");
  exit(0);
}

static unsigned char pristine[32];

// Forks for a while. Once there is input, each child says if its malloc is not as it was.
static void breed(void) {
  dprintf(STDOUT_FILENO, "breeding\n");
  for (int i = 0; i < 40; i++, usleep(1000)) {
    if (fork()) continue;
    poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, -1);
    if (memcmp(pristine, use(malloc), sizeof pristine)) dprintf(STDOUT_FILENO, "diverted\n");
    _exit(0);
  }
  while (wait(NULL) > 0) {
  }
}

// Puts data where an allocator's code was, and forks.
static void unload(const char *path) {
  int file = open(path, O_RDONLY);
  size_t size = lseek(file, 0, SEEK_END);
  void *code = mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
  mmap(code, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (!fork()) work_steadily(), _exit(0);
  wait(NULL);
}

int main(int argc, char **argv) {
  const char *scene = argv[1];
  memcpy(pristine, use(malloc), sizeof pristine);
  if (strcmp(scene, "after-exec"))
    stop_at("ready");
  else
    work_steadily();
  if (!strcmp(scene, "exec")) execl(argv[2], argv[2], "after-exec", NULL);
  if (!strcmp(scene, "free-all")) free_all();
  if (!strcmp(scene, "breed")) breed();
  if (!strcmp(scene, "unload")) unload(argv[2]);
  if (!strcmp(scene, "load") && !dlopen(argv[2], RTLD_NOW)) return 1;
  if (!strcmp(scene, "daemon") && fork()) return 0;
  stop_at("done");
}
