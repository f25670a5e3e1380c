// Finds a thread's values as a recipe does, given the offset and the kind of C library.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static long offset;
static int musl;

static void *check(void *value) {
  for (int i = 0; i < 70; i++) {
    pthread_key_t key;
    if (pthread_key_create(&key, NULL) || pthread_setspecific(key, value)) break;
    char *base = (char *)__builtin_thread_pointer() + offset;
    void *found = musl ? (*(void ***)base)[key] : ((void ***)base)[key / 32][key % 32 * 2 + 1];
    if (found != value) exit(1);
  }
  return NULL;
}

int main(int argc, char **argv) {
  offset = atol(argv[1]), musl = atoi(argv[2]);
  pthread_t thread;
  check(&offset);
  pthread_create(&thread, NULL, check, &musl);
  pthread_join(thread, NULL);
  puts("found");
}
