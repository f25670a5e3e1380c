// Reaches the allocator by the ways that pass over a preloaded library. The argument is plugin.c.
#include "expect.h"
#include <dlfcn.h>

enum { COUNT = 10 };

static void *find(void *library, const char *name) {
  void *function = library ? dlsym(library, name) : NULL;
  if (!function) exit(1);
  return function;
}

NAMED void freed_by_deep_plugin(void (*release)(void *)) {
  for (int i = 0; i < COUNT; i++) release(malloc(MIB));
  expect(__func__, MIB, COUNT, 0);
}

NAMED void made_by_deep_plugin(void (*work)(void)) {
  for (int i = 0; i < COUNT; i++) work();
  expect(__func__, MIB, COUNT, COUNT);
}

NAMED void freed_through_handle(void (*release)(void *)) {
  for (int i = 0; i < COUNT; i++) release(malloc(MIB));
  expect(__func__, MIB, COUNT, 0);
}

NAMED void made_in_namespace(void (*work)(void)) {
  for (int i = 0; i < COUNT; i++) work();
  expect(__func__, MIB, COUNT, COUNT);
}

int main(int argc, char **argv) {
  stop_at("ready");
  void *deep = dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND);
  freed_by_deep_plugin(find(deep, "plugin_release"));
  made_by_deep_plugin(find(deep, "plugin_work"));
  freed_through_handle(find(dlopen("libc.so.6", RTLD_NOW), "free"));
  stop_at("bound");
  void *work = find(dlmopen(LM_ID_NEWLM, argv[1], RTLD_NOW), "plugin_work");
  stop_at("loaded");
  made_in_namespace(work);
  stop_at("done");
}
