// A library whose one function is called NAME, and is of a size that depends on STEPS.
#ifndef STEPS
#define STEPS 600
#endif
#define TEXT(x) #x
#define NOPS(n) ".rept " TEXT(n) "; nop; .endr"

static __attribute__((noipa)) void NAME(void) { __asm__ volatile(NOPS(STEPS)); }

void *entry(void) { return NAME; }
