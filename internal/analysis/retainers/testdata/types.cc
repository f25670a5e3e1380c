// The containers and smart pointers of the standard library, each with parts that only it leads to.
#include "common.h"
#include <deque>
#include <forward_list>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

namespace shop {
struct Part {
  std::string name = std::string(100, 'n');
};
struct Item {
  virtual ~Item() = default;
};
template <typename Count>
struct Bundle : Item {
  Count count = 0;
  Part part;
};
struct Store {
  std::vector<Part> vector;
  std::vector<std::unique_ptr<Item>> unique;
  std::vector<std::shared_ptr<Part>> shared;
  std::vector<std::shared_ptr<Item>> derived;
  std::shared_ptr<Part> separate;
  std::map<int, Part> map;
  std::set<std::string> set;
  std::unordered_map<std::string, Part> hash;
  std::list<Part> list;
  std::forward_list<Part> forward;
  std::deque<Part> deque;
  std::optional<std::vector<Part>> optional;
  std::variant<long, std::string, std::vector<Part>> variant;
};
}  // namespace shop

std::unique_ptr<shop::Store> g_store;

static NOINLINE void fill(shop::Store &s) {
  s.separate.reset(new shop::Part);
  s.optional.emplace(3);
  s.variant = std::vector<shop::Part>(4);
  s.vector.resize(50);
  for (int i = 0; i < 50; i++) {
    s.unique.push_back(std::make_unique<shop::Bundle<unsigned long>>());
    s.shared.push_back(std::make_shared<shop::Part>());
    s.derived.push_back(std::make_shared<shop::Bundle<short>>());
    s.map[i], s.hash[std::string(50 + i, 'k')];
    s.set.insert(std::string(50 + i, 's'));
    s.list.emplace_back(), s.forward.emplace_front();
    for (int j = 0; j < 5; j++) s.deque.emplace_back(), s.deque.emplace_front();
  }
}

// No global leads to it, so only its vtable gives its type.
static NOINLINE shop::Item *make_item() { return new shop::Bundle<char>; }

int main() {
  g_store = std::make_unique<shop::Store>();
  fill(*g_store);
  shop::Item *volatile item = make_item();
  checkpoint("ready");
  return !item;
}
