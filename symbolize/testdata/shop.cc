// Scopes, templates, lambdas and a vtable, for the symbolizer to name.
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#define INLINE inline __attribute__((always_inline))

namespace shop {
namespace {
struct Shelf {
  INLINE void *stock(size_t size) { return valloc(size); }
};
}  // namespace

template <typename T>
struct Box {
  INLINE static void *wrap(size_t count) { return Shelf().stock(count * sizeof(T)); }
};

struct Cart {
  virtual ~Cart();
  __attribute__((noinline)) void add(const std::string &name, size_t count);
  std::map<std::string, std::vector<void *>> items;
};

Cart::~Cart() {}

void Cart::add(const std::string &name, size_t count) {
  items[name].push_back(Box<int>::wrap(count));
}

Cart *carts[4];
}  // namespace shop

int main(int argc, char **argv) {
  auto open = [&](int i) { return shop::carts[i % 4] = new shop::Cart; };
  open(argc)->add(argv[0], argc);
}
