// touch MIB: writes to that much memory, and frees it just before it exits.
#include "expect.h"
#include <string.h>

int main(int argc, char **argv) {
  size_t size = (size_t)atoi(argv[1]) * MIB;
  free(use(memset(malloc(size), 1, size)));
}
