// A PostgreSQL extension that leaks through palloc. It needs no server headers.
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

extern void *TopMemoryContext, *CurrentMemoryContext, *palloc(size_t);
extern char pkglib_path[];

// Borrow the description of the server's ABI from one of its own modules.
const void *Pg_magic_func(void) {
  char path[2048];
  strcat(strcpy(path, pkglib_path), "/plpgsql.so");
  return ((const void *(*)(void))dlsym(dlopen(path, RTLD_LAZY), "Pg_magic_func"))();
}

const int *pg_finfo_audit(void) {
  static const int api_version = 1;
  return &api_version;
}

__attribute__((noinline)) static void *remember_query(void) {
  void *before = CurrentMemoryContext;
  CurrentMemoryContext = TopMemoryContext;
  void *entry = memset(palloc(200), 1, 200);
  CurrentMemoryContext = before;
  return entry;
}

uintptr_t audit(void *call) { return remember_query() != NULL; }
