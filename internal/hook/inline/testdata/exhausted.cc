// Makes new fail for blocks too small to be sampled, and catches that.
#include "common.h"
#include <new>
#include <sys/resource.h>

int main() {
  pause_at("ready");
  const rlimit nothing_more{};
  REQUIRE(setrlimit(RLIMIT_AS, &nothing_more) == 0);
  for (int caught = 0; caught < 20;) {
    try {
      REQUIRE(use(operator new(4 << 20)));
    } catch (const std::bad_alloc &) {
      caught++;
    }
  }
  pause_at("done");
}
