// depths PLUGIN: stacks that are deep, or pass through a signal, libc or a library since unloaded.
#include "expect.h"
#include <dlfcn.h>
#include <signal.h>

NAMED void descend(int levels) {
  levels ? descend(levels - 1) : (void)use(malloc(MIB));
  use(NULL);
}

NAMED void on_signal(int signal) { use(malloc(MIB)); }
NAMED void signalled(void) {
  signal(SIGUSR1, on_signal);
  raise(SIGUSR1);
  use(NULL);
}

NAMED void untouched_pages(void) {
  char pages[100000];
  use(pages), use(malloc(MIB));
}

NAMED void with_plugin(const char *path) {
  void *plugin = dlopen(path, RTLD_NOW);
  if (!plugin) exit(1);
  ((void (*)(void))dlsym(plugin, "plugin_work"))();
  dlclose(plugin);
}

int main(int argc, char **argv) {
  stop_at("ready");
  descend(300), signalled(), untouched_pages(), with_plugin(argv[1]);
  const char *sites[] = {"descend", "on_signal", "signalled", "untouched_pages", "plugin_work"};
  for (int i = 0; i < 5; i++) expect(sites[i], MIB, 1, 1);
  stop_at("done");
}
