// A table that three globals lead to by different ways, and a list of which a stack has a node.
// With -DNOTE, a fourth has two pointers in fields that are numbers.
#include "common.h"

struct table {
  long rows;
  char *cells;
};
struct link {
  struct link *next;
  struct table *table;
};
struct session {
  long id;
  struct table *recent;
};
struct {
  long version;
  struct table *current;
} g_config;
struct note {
  long stale, disguised;
} *g_note;
struct session *g_session;
struct link *g_history, *g_queue;

static NOINLINE struct link *build(void) {
  struct table *table = g_config.current = calloc(1, sizeof *table);
  table->cells = calloc(1, MIB);
  g_session = calloc(1, sizeof *g_session);
  g_session->recent = table;
  for (int i = 0; i < 1000; i++) {
    struct link *older = calloc(1, sizeof *older), *waiting = calloc(1, sizeof *waiting);
    *older = (struct link){g_history, i ? NULL : table}, g_history = older;
    waiting->next = g_queue, g_queue = waiting;
  }
#ifdef NOTE
  g_note = calloc(1, sizeof *g_note);
  *g_note = (struct note){(long)g_session, (long)calloc(1, 500)};
#endif
  return g_queue->next;
}

int main(void) {
  struct link *volatile leftover = build();
  checkpoint("ready");
  return !leftover;
}
