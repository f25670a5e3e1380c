// A program that embeds the interpreter.
#include <Python.h>
#include <pthread.h>

__attribute__((noinline)) int run_script(int argc, char **argv) {
  return Py_BytesMain(argc, argv) != 0;
}

int main(int argc, char **argv) {
  // The interpreter's key is then beyond those that glibc keeps in the thread itself.
  pthread_key_t key;
  for (int i = 0; i < 40; i++) pthread_key_create(&key, NULL);
  return run_script(argc, argv);
}
