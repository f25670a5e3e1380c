// One thread stays in vfork until a line is read.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *spawn(void *unused) {
  if (vfork() == 0) {
    char c;
    _exit(write(1, "ready\n", 6) != 6 || read(0, &c, 1) != 1);
  }
  for (;;) pause();
  return unused;
}

int main(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, spawn, NULL);
  for (;;) pause();
}
