// A small server loop with one leak, one cache that fills and levels off, and some churn.
// Usage: leaky [SECONDS]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa))

enum { CACHE_SLOTS = 256, THUMBNAIL_BYTES = 96 << 10, BODY_BYTES = 32 << 10 };

struct session {
  struct session *next;
  char transcript[48 << 10];
};

struct session *open_sessions;
char *thumbnail_cache[CACHE_SLOTS];

OWN_FRAME static char *read_body(unsigned request) {
  return memset(malloc(BODY_BYTES), request, BODY_BYTES);
}

OWN_FRAME static void cache_thumbnail(unsigned request) {
  char **slot = &thumbnail_cache[request % CACHE_SLOTS];
  if (!*slot) *slot = memset(malloc(THUMBNAIL_BYTES), 1, THUMBNAIL_BYTES);
}

OWN_FRAME static void open_session(const char *body) {
  struct session *session = malloc(sizeof *session);
  memcpy(session->transcript, body, BODY_BYTES);
  session->next = open_sessions;
  open_sessions = session;
}

OWN_FRAME static void close_session(void) {
  struct session *session = open_sessions;
  open_sessions = session->next;
  free(session);
}

OWN_FRAME static void handle_request(unsigned request) {
  char *body = read_body(request);
  open_session(body);
  cache_thumbnail(request);
  int failed = request % 2;
  if (!failed) close_session();  // the bug: a failed request keeps its session
  free(body);
}

int main(int argc, char **argv) {
  time_t end = time(NULL) + (argc > 1 ? atoi(argv[1]) : 10);
  unsigned requests = 0;
  for (; time(NULL) < end; usleep(2000)) handle_request(requests++);
  printf("served %u requests\n", requests);
}
