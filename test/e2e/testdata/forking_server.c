// Forks one short-lived child for each request until it is killed. Only the children allocate.
#include "expect.h"
#include <sys/wait.h>

NAMED void serve_request(void) {
  for (int i = 0; i < 20000; i++) free(use(malloc(4000)));
}

int main(void) {
  stop_at("ready");
  for (;;) {
    if (!fork()) usleep(20000), serve_request(), _exit(0);
    wait(NULL);
  }
}
