// reload PLUGIN PLUGIN: runs two plugins, which come to lie at one address, and is then killed.
#include "expect.h"
#include <dlfcn.h>
#include <signal.h>

int main(int argc, char **argv) {
  void *first = dlopen(argv[1], RTLD_NOW);
  ((void (*)(void))dlsym(first, "plugin_work"))();
  dlclose(first);
  ((void (*)(void))dlsym(dlopen(argv[2], RTLD_NOW), "other_work"))();
  stop_at("ready");
  raise(SIGKILL);
}
