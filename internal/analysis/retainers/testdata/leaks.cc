// Leaks in the way that the argument names, and then waits, or at the end of its input exits.
#include "common.h"
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace shop {
struct Item {
  virtual ~Item() = default;
  std::string name = std::string(300, 'n');
};
struct Order {
  virtual ~Order() = default;
  std::shared_ptr<Order> related;
  std::vector<std::unique_ptr<Item>> items;
};
}  // namespace shop

shop::Order *g_order;
std::map<int, std::string> *g_index;

struct Node {
  Node *left, *right;
  char payload[200];
};

static Node *tree(int depth) {
  return depth ? new Node{tree(depth - 1), tree(depth - 1), {}} : nullptr;
}

static void fill(shop::Order &order, int items) {
  order.items.reserve(items);
  for (int i = 0; i < items; i++) order.items.push_back(std::make_unique<shop::Item>());
}

static NOINLINE void leak(const std::string &how) {
  fill(*(g_order = new shop::Order), 100);
  g_index = new std::map<int, std::string>;
  for (int i = 0; i < 500; i++) {
    (*g_index)[i] = std::string(100, 'v');
    if (how == "strings") opaque(strdup(std::string(50 + i, 's').c_str()));
    if (how == "trees") opaque(tree(i % 5));
    if (how == "large" && i < 10) opaque(calloc(1, MIB + i));
    if (how == "cycles") {
      auto a = std::make_shared<shop::Order>(), b = std::make_shared<shop::Order>();
      a->related = b, b->related = a;
      fill(*a, 3);
    }
  }
}

int main(int argc, char **argv) {
  leak(argv[1]);
  forget();
  checkpoint("ready");
  _exit(0);
}
