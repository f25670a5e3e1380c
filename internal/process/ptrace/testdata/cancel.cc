// Two threads hold a mutex each in a timed call, and are cancelled after a line of input. It prints
// whether each mutex was unlocked. It aborts if a call returns. A third thread prints the elapsed
// milliseconds of an epoll_wait with the timeout of argv[1].
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <mutex>

static std::mutex mutexes[2];

static void *wait_in_epoll(void *) {
  std::lock_guard<std::mutex> lock(mutexes[0]);
  epoll_event event;
  epoll_wait(epoll_create1(0), &event, 1, 600000);
  abort();
}

static void *wait_in_recv(void *) {
  std::lock_guard<std::mutex> lock(mutexes[1]);
  int sockets[2];
  timeval timeout = {600, 0};
  socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
  setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  char byte;
  recv(sockets[0], &byte, 1, 0);
  abort();
}

static void *measure_epoll(void *timeout_ms) {
  epoll_event event;
  auto start = std::chrono::steady_clock::now();
  if (epoll_wait(epoll_create1(0), &event, 1, atoi((char *)timeout_ms)) != 0) abort();
  auto elapsed = std::chrono::steady_clock::now() - start;
  dprintf(1, "%ld\nexpired\n", (long)(elapsed / std::chrono::milliseconds(1)));
  return nullptr;
}

int main(int, char **argv) {
  pthread_t threads[3];
  pthread_create(&threads[0], nullptr, wait_in_epoll, nullptr);
  pthread_create(&threads[1], nullptr, wait_in_recv, nullptr);
  pthread_create(&threads[2], nullptr, measure_epoll, argv[1]);
  dprintf(1, "ready\n");
  getchar();
  for (int i = 0; i < 2; i++) {
    pthread_cancel(threads[i]);
    pthread_join(threads[i], nullptr);
    dprintf(1, "%s\n", mutexes[i].try_lock() ? "unlocked" : "locked");
  }
  dprintf(1, "done\n");
}
