// As much of an interpreter as inspect reads, for the machines and builds that are not at hand.
#include <pthread.h>

struct key {
  int initialized;
  pthread_key_t key;
};

struct {
  char cookie[8];
  long version, free_threaded, before[5000];
  void *interpreter;
  struct key key;
} _PyRuntime = {"xdebugpy", VERSION, FREE_THREADED};

const unsigned long Py_Version = VERSION;
long PyCode_Type[5] = {[4] = CODE_BYTES};

void *PyThread_tss_get(struct key *key) { return pthread_getspecific(key->key); }

void *PyGILState_GetThisThreadState(void) {
  if (__builtin_expect(!_PyRuntime.interpreter, UNLIKELY)) return 0;
  return PyThread_tss_get(&_PyRuntime.key);
}
