// attribution MODE: grows by about 64 MiB between "ready" and "done", for one known reason.
#include "expect.h"
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { SIZE = 64 * MIB };
static char *blocks[SIZE / 64];

NAMED void *allocate_record(size_t size) { return use(memset(malloc(size), 1, size)); }
NAMED void reserve_buffer(size_t size) { use(malloc(size)); }

NAMED void update_record(char *record, size_t size) { use(memset(record, 1, size)); }
NAMED void *checked_malloc(void) { return use(malloc(SIZE / 1024)); }
NAMED void use_scratch(void) { use(NULL), free(checked_malloc()), use(NULL); }
NAMED void keep_block(void) { use(memset(checked_malloc(), 1, SIZE / 1024)); }

// A macro, so that the fault is in the caller's own frame.
#define WRITE_PAGES(start, size) \
  for (size_t offset = 2048; offset < (size); offset += 4096) ((volatile char *)(start))[offset]++

NAMED void load_table(char *table) { WRITE_PAGES(table, SIZE); }
NAMED void update_table(char *table) { WRITE_PAGES(table, SIZE); }

static void fork_idle_child(void) {
  if (fork()) return;
  for (pid_t group = getpgrp(); getpgid(group) == group;) usleep(100000);
  _exit(0);
}

static void grow_by_fork(const char *mode, char *table) {
  if (strncmp(mode, "old-", 4)) load_table(table);
  if (strstr(mode, "copying-children")) {
    for (int i = 0; i < 4; i++) {
      if (!fork()) {
        WRITE_PAGES(table, 8 * MIB);
        _exit(0);
      }
      wait(NULL);
    }
    return;
  }
  if (strstr(mode, "parent-exits")) {
    fork_idle_child(), fork_idle_child();
    stop_at("done");
    _exit(0);
  }
  if (strstr(mode, "child-exits")) {
    int pipe_fds[2];
    if (pipe(pipe_fds)) exit(1);
    if (!fork()) close(pipe_fds[1]), _exit(read(pipe_fds[0], table, 1));
    update_table(table), close(pipe_fds[1]), wait(NULL);
    return;
  }
  fork_idle_child(), fork_idle_child();
  if (strstr(mode, "unmap")) {
    munmap(table, SIZE);
  } else {
    update_table(table);
  }
}

int main(int argc, char **argv) {
  const char *mode = argv[1];
  char *table = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (!strncmp(mode, "old-", 4)) load_table(table);
  if (!strcmp(mode, "filled-pool"))
    for (int i = 0; i < 1024; i++) blocks[i] = use(malloc(SIZE / 1024));
  stop_at("ready");
  if (!strcmp(mode, "filled-pool")) {  // beside churn, and a large buffer that is freed
    free(allocate_record(SIZE));
    for (int i = 0; i < 1024; i++) memset(blocks[i], 1, SIZE / 1024), free(allocate_record(100000));
  } else if (!strcmp(mode, "headers")) {
    for (int i = 0; i < SIZE / 32; i++) allocate_record(8);
  } else if (!strcmp(mode, "fragmented")) {
    for (int i = 0; i < SIZE / 256; i++) blocks[i] = allocate_record(240);
    for (int i = 0; i < SIZE / 256; i++)
      if (i % 16) free(blocks[i]);
  } else if (!strcmp(mode, "unwritten")) {
    reserve_buffer(1024 * MIB);
    for (int i = 0; i < 4096; i++) reserve_buffer(100000);
    for (int i = 0; i < 64; i++) allocate_record(MIB);
  } else if (!strcmp(mode, "reallocated")) {  // moved by mremap
    char *buffer = NULL;
    for (int i = 1; i <= 64; i++) {
      buffer = use(realloc(buffer, i * MIB));
      memset(buffer + (i - 1) * MIB, 1, MIB);
    }
  } else if (!strcmp(mode,
                     "wrapped")) {  // a hot call site that the sampler cannot tell from the leak's
    for (int i = 0; i < 1024; i++) {
      for (int j = 0; j < 5000; j++) use_scratch();
      keep_block();
    }
  } else if (!strcmp(mode, "filled-later")) {
    for (int i = 0; i < SIZE / 16000; i++) update_record(use(malloc(16000)), 16000);
  } else {
    grow_by_fork(mode, table);
  }
  stop_at("done");
}
