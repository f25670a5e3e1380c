// Starts as musl does on arm64: with no call, and a return address of zero.
#include "record.h"

__asm__(".pushsection .text\n.globl _start\n_start: mov x29, 0; mov x30, 0; b begin\n.popsection");

FRAME void begin(void) {
  record("bare");
  _exit(0);
}
