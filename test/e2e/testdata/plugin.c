#include "expect.h"

NAMED void plugin_work(void) { use(malloc(MIB)); }

NAMED void plugin_release(void *block) { free(block); }
