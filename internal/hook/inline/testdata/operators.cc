// Uses each form of new and delete once, and makes new fail.
#include "common.h"
#include <new>

static void *kept(size_t size, void *block) { return expect(size, 1, 1), use(block); }
static void *freed(size_t size, void *block) { return expect(size, 1, 0), use(block); }

static int handler_calls;

static void throwing_handler() { handler_calls++, throw std::bad_alloc(); }

static bool refused() {
  static volatile size_t too_much = size_t(1) << 58;
  try {
    use(operator new[](too_much));
  } catch (const std::bad_alloc &) {
    return true;
  }
  return false;
}

int main(int argc, char **argv) {
  pause_at("ready");
  std::set_new_handler(throwing_handler);
  // Debian's mimalloc aborts where it should throw, hooked or not.
  if (!strstr(argv[1], "mimalloc")) REQUIRE(refused() && handler_calls > 0);

  const std::align_val_t wide{128};
  kept(5001, operator new(5001));
  kept(5002, operator new[](5002));
  kept(5003, operator new(5003, std::nothrow));
  kept(5120, operator new[](5120, wide));
  operator delete(freed(5004, operator new(5004)));
  operator delete(freed(5005, operator new(5005)), 5005);
  operator delete[](freed(5006, operator new[](5006, std::nothrow)));
  operator delete[](freed(5007, operator new[](5007)), 5007);
  operator delete(freed(5248, operator new(5248, wide)), wide);
  operator delete(freed(5376, operator new(5376, wide, std::nothrow)), 5376, wide);
  pause_at("done");
}
