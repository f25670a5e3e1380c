// Each argument is a round, KIND:SIZE:COUNT, that waits for a line of input and ends in "done".
#include "common.h"
#include <malloc.h>
#include <sys/wait.h>

// C++'s new and delete, which the allocators other than a libc's define.
__attribute__((weak)) void *_Znwm(size_t), _ZdlPv(void *);

static size_t size;

static void *allocate_once(void *unused) { return free(use(malloc(size))), NULL; }

static void hold_then_free(long count) {
  void **blocks = calloc(count, sizeof *blocks);
  for (long i = 0; i < count; i++) blocks[i] = malloc(size);
  pause_at("held");
  for (long i = 0; i < count; i++) free(blocks[i]);
}

// The child frees a block of its parent's, which must stay live.
static void fork_child(long count) {
  void *inherited = use(malloc(size + 1));
  pid_t child = fork();
  if (child == 0) {
    dprintf(1, "%d\nforked\n", getpid());
    free(inherited);
    while (count--) allocate_once(NULL);
    pause_at("allocated");
    _exit(0);
  }
  int status;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void fork_many(long count) {
  while (count--) {
    if (fork() == 0) allocate_once(NULL), _exit(0);
  }
  while (wait(NULL) > 0) {
  }
}

static void play(const char *kind, long count) {
  if (!strcmp(kind, "hold")) return hold_then_free(count);
  if (!strcmp(kind, "fork")) return fork_child(count);
  if (!strcmp(kind, "storm")) return fork_many(count);
  for (long i = 0; i < count; i++) {
    pthread_t thread;
    if (!strcmp(kind, "pairs")) allocate_once(NULL);
    if (!strcmp(kind, "leak")) use(malloc(size));
    if (!strcmp(kind, "nested")) free(use(realloc(use(NULL), size))), free(use(memalign(16, size)));
    if (!strcmp(kind, "zeroed")) free(use(calloc(4, size / 4)));
    if (!strcmp(kind, "moved")) free(use(realloc(use(malloc(size / 2)), size)));
    if (!strcmp(kind, "new")) _ZdlPv(use(_Znwm(size)));
    if (!strcmp(kind, "threads"))
      pthread_create(&thread, NULL, allocate_once, NULL), pthread_join(thread, NULL);
  }
}

int main(int argc, char **argv) {
  pause_at("ready");
  for (int i = 1; i < argc; i++) {
    char kind[16];
    long count;
    REQUIRE(sscanf(argv[i], "%15[a-z]:%zu:%ld", kind, &size, &count) == 3);
    play(kind, count);
    pause_at("done");
  }
}
