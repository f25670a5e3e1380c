// alternate PLUGIN PLUGIN ROUND_COUNT: loads, runs and unloads two plugins in turn, at one address.
#include "expect.h"
#include <dlfcn.h>

int main(int argc, char **argv) {
  for (int i = 0; i < 2 * atoi(argv[3]); i++) {
    void *plugin = dlopen(argv[1 + i % 2], RTLD_NOW);
    ((void (*)(void))dlsym(plugin, i % 2 ? "other_work" : "plugin_work"))();
    dlclose(plugin);
  }
}
