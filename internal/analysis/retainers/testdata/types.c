// The ways in which C types a block, or fails to.
#include "common.h"

struct entry {
  struct entry *next, *previous;
  char *key;
  void *value;
};
typedef struct {
  struct entry *head, *tail;
} queue;
struct shard {
  long id;
  struct entry **buckets;
  double load[4];
};
struct message {
  struct message *next;
  long count;
  char *parts[];
};
struct circle {
  char *label;
  double radius, x, y;
};
struct square {
  double side, x, y, angle;
};
struct animal {
  char *name;
  long legs, eyes;
};
struct dog {
  struct animal base;
  char *collar;
};
struct hidden;
struct {
  queue pending;
  struct shard *shards;
  struct message *inbox;
  struct circle *circle;
  struct square *square;
  struct animal *animal;
  struct dog *dog;
  struct hidden *handle;
  union {
    struct circle *circle;
    struct square *square;
  } either;
} g_server;
__thread struct circle *t_circle;

static char *text(size_t length) {
  char *s = calloc(1, length + 1);
  for (size_t i = 0; i < length; i++) s[i] = "SECRET words "[i % 13];
  return s;
}

static struct entry *new_entry(struct entry *next) {
  struct entry *e = calloc(1, sizeof *e);
  e->next = next, e->key = text(200), e->value = calloc(1, 3000);
  if (next) next->previous = e;
  return e;
}

static NOINLINE void build(void) {
  g_server.pending.head = g_server.pending.tail = new_entry(NULL);
  for (int i = 1; i < 100; i++) g_server.pending.head = new_entry(g_server.pending.head);
  g_server.shards = calloc(4, sizeof(struct shard));
  for (int i = 0; i < 4; i++) {
    g_server.shards[i].buckets = calloc(16, sizeof(struct entry *));
    for (int j = 0; j < 10; j++) g_server.shards[i].buckets[j] = new_entry(new_entry(NULL));
  }
  for (int i = 0; i < 20; i++) {
    struct message *m = calloc(1, sizeof *m + (i + 1) * sizeof(char *));
    for (; m->count <= i; m->count++) m->parts[m->count] = text(50);
    m->next = g_server.inbox, g_server.inbox = m;
  }
  g_server.square = (struct square *)(g_server.circle = calloc(1, sizeof(struct circle)));
  g_server.dog = calloc(1, sizeof(struct dog));
  g_server.animal = &g_server.dog->base;
  g_server.dog->base.name = text(30), g_server.dog->collar = text(30);
  g_server.handle = calloc(1, 500);
  g_server.either.square = calloc(1, sizeof(struct square));
  t_circle = calloc(1, sizeof(struct circle));
  t_circle->label = text(30);
}

int main(void) {
  build();
  checkpoint("ready");
}
