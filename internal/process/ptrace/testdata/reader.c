// Answers each byte of its input. With an argument, two more threads sleep and wake.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *sleep_repeatedly(void *unused) {
  for (;;) usleep(100);
  return unused;
}

int main(int argc, char **argv) {
  pthread_t thread;
  for (int i = 0; argc > 1 && i < 2; i++) pthread_create(&thread, NULL, sleep_repeatedly, NULL);
  dprintf(1, "ready\n");
  for (char byte; read(0, &byte, 1) == 1;) dprintf(1, "alive\n");
}
