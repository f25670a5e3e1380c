// Runs programs in the machine of BPF and the inline hook. Its input is the memory and then the
// programs, and it prints each one's output in hex.
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

typedef unsigned char __u8;
typedef unsigned __u32;
typedef long __s64;
typedef unsigned long __u64;
#define INLINE static inline
#include "../../../../bpf/recipe.h"

static char memory[8192];

INLINE bool read_memory(struct machine *m, void *to, __u64 bytes, __u64 address) {
  return address < sizeof memory && bytes <= sizeof memory - address &&
         memcpy(to, memory + address, bytes);
}

int main(void) {
  static struct machine m;
  static struct recipe recipe;
  static __u64 seen[RECIPE_SEEN_HASHES];
  if (!fread(memory, sizeof memory, 1, stdin)) return 1;
  while (fread(&recipe, sizeof recipe, 1, stdin)) {
    memset(&m, 0, sizeof m);
    for (int left = RECIPE_STEPS; left && recipe_step(&m, &recipe, seen);) left--;
    for (int at = 0; at < m.state.used; at++) printf("%02x", ((__u8 *)m.output)[at]);
    puts("");
  }
}
