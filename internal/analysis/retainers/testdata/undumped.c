// A block whose only pointer is in shared memory, which a core may leave out.
#include "common.h"
#include <sys/mman.h>

static NOINLINE void build(void) {
  void **shared = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  shared[0] = calloc(1, 10 * KIB);
}

int main(void) {
  build();
  checkpoint("ready");
}
