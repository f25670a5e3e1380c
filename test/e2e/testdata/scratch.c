// scratch COUNT: keeps blocks of 1 MiB while a scratch buffer of that size is allocated and freed
// COUNT times, after as many before. All go through one wrapper. keep_some_scratch also keeps one
// buffer in COUNT/20.
#include "expect.h"

NAMED void *checked_malloc(size_t size) { return use(malloc(size)); }
NAMED void use_scratch(void) { free(checked_malloc(MIB)); }

NAMED void keep_block(void) {
  char frame[256];
  use(frame), use(checked_malloc(MIB));
}

NAMED void keep_some_scratch(int keeps) {
  void *block = use(malloc(MIB));
  if (!keeps) free(block);
}

int main(int argc, char **argv) {
  int count = atoi(argv[1]);
  stop_at("ready");
  for (int i = 0; i < count; i++) use_scratch();
  stop_at("thinned");
  for (int i = 0; i < count; i++) {
    use_scratch();
    if (argc > 2) keep_some_scratch(i % (count / 20) == count / 40);
    if (i % (count / 100) == 0) keep_block();
  }
  stop_at("done");
}
