// A sanitizer has to be loaded first, and aborts or goes blind behind this library. allocprof does
// not preload into such a command, but any descendant may be one. None of its code has run yet, so
// it can start over without us. Nothing here may call libc, whose functions a sanitizer replaces.
#pragma once
#include "objects.h"

IMPORT word __sanitizer_get_current_allocated_bytes(void);

// Turns each place of this library in LD_PRELOAD into separators. Returns whether there was one.
static bool leave_preload_list(char **variables) {
  bool left = false;
  for (; *variables; variables++) {
    char *entry = (char *)after(*variables, "LD_PRELOAD=");
    for (char *end = entry; entry && *entry; entry = end + (*end != 0)) {
      bool ours = false;
      for (end = entry; *end && *end != ':' && *end != ' '; end++) {
        ours = *end != '/' && (ours || after(end, "liballocprof"));
      }
      for (left |= ours; ours && entry < end; entry++) *entry = ':';
    }
  }
  return left;
}

// Under `ld.so PROGRAM`, the executable is not the program.
static bool kernel_ran_the_program(char **variables) {
  enum { AT_BASE = 7 };
  while (*variables++) {
  }
  // The dynamic linker leaves gaps where it takes variables out.
  const word *entry = (word *)variables;
  while (!*entry) entry++;
  while (*entry && *entry != AT_BASE) entry += 2;
  return entry[0] && entry[1];
}

static void step_aside_for_sanitizer(char **argv, char **variables) {
  if (!__sanitizer_get_current_allocated_bytes || !kernel_ran_the_program(variables)) return;
  char path[4096];
  long length =
      system_call(READLINKAT, AT_FDCWD, (word) "/proc/self/exe", (word)path, sizeof path - 1);
  if (length <= 0 || !leave_preload_list(variables)) return;
  path[length] = 0;
  system_call(EXECVE, (word)path, (word)argv, (word)variables, 0);
}
