// Loads each library in argv, allocates through it, and unloads and deletes it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef PLUGIN
void *volatile kept;

void plugin_allocates(void) { kept = malloc(1 << 20); }
#else
static void checkpoint(const char *word) {
  puts(word);
  fflush(stdout);
  getchar();
}

int main(int argc, char **argv) {
  checkpoint("ready");
  for (int i = 1; i < argc; i++) {
    void *plugin = dlopen(argv[i], RTLD_NOW);
    ((void (*)(void))dlsym(plugin, "plugin_allocates"))();
    checkpoint("loaded");
    if (dlclose(plugin) || unlink(argv[i])) return 1;
  }
  checkpoint("done");
}
#endif
