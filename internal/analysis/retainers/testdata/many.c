// So many blocks of 88 bytes: a quarter each in a list, a tree, a table and a random graph.
// A second argument adds a list of so many nodes of any size.
// After "ready" it prints the addresses of the list, for tests to track.
#include "common.h"

struct node {
  struct node *next, *other;
  char payload[72];
};
struct node *g_list, *g_tree, **g_table, *g_graph, *g_mixed;

static struct node *new_node(struct node *next, struct node *other) {
  struct node *node = calloc(1, sizeof *node);
  node->next = next, node->other = other;
  return node;
}

static struct node *tree(long size) {
  return size ? new_node(tree((size - 1) / 2), tree(size / 2)) : NULL;
}

static NOINLINE void build(long quarter) {
  g_table = calloc(quarter, sizeof *g_table);
  for (long i = 0; i < quarter; i++) g_graph = g_table[i] = new_node(g_graph, NULL);
  for (long i = 0; i < quarter; i++) g_table[i]->other = g_table[random() % quarter];
  for (long i = 0; i < quarter; i++) g_table[i] = new_node(NULL, NULL);
  for (long i = 0; i < quarter; i++) g_list = new_node(g_list, NULL);
  g_tree = tree(quarter);
}

static NOINLINE void build_mixed(long length) {
  for (long i = 0; i < length; i++) {
    struct node *node = calloc(1, sizeof *node + random() % 500);
    node->other = g_mixed;
    g_mixed = node;
  }
}

static NOINLINE void print_list(void) {
  for (struct node *node = g_list; node; node = node->next) dprintf(1, "%lu\n", (uintptr_t)node);
}

int main(int argc, char **argv) {
  build(atol(argv[1]) / 4);
  if (argc > 2) build_mixed(atol(argv[2]));
  checkpoint("ready");
  print_list();
  forget();
  checkpoint("listed");
}
