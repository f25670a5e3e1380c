// A library for dlopen, and for the dynamic loader to initialise before the program starts.
#include "record.h"

FRAME __attribute__((constructor)) static void initialise(void) {
  record("library-constructor");
  STAY();
}

FRAME void plugin(void (*callback)(void)) {
  callback();
  STAY();
}
