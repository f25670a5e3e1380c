// operator new, with exceptions and a new-handler that cross it.
#include "expect.h"
#include <new>

namespace fleet {
struct Van {
  char load[328];
};
struct alignas(64) Dock {
  char bays[192];
};
volatile size_t too_much = size_t{1} << 61;

NAMED void buy() { use(new Van); }
NAMED void rent() { delete static_cast<Van *>(use(new Van)); }
NAMED void rent_many() { delete[] static_cast<char *>(use(new char[1100])); }
NAMED void build_dock() { use(new Dock); }
NAMED void try_to_buy() { use(new (std::nothrow) Van); }
NAMED void in_handler() {
  use(malloc(56));
  std::set_new_handler(nullptr);
}
NAMED bool overreach() {
  std::set_new_handler(in_handler);
  try {
    use(operator new(too_much));
  } catch (const std::bad_alloc &) {
    return true;
  }
  return false;
}
}  // namespace fleet

int main(int argc, char **) {
  using namespace fleet;
  const int times = 20, throws = argc > 1 ? 0 : times;
  stop_at("ready");
  for (int i = 0; i < times; i++) {
    if (throws && !overreach()) return 1;
    buy(), rent(), rent_many(), build_dock(), try_to_buy();
  }
  expect("fleet::buy", 328, times, times);
  expect("fleet::rent", 328, times, 0);
  expect("fleet::rent_many", 1100, times, 0);
  expect("fleet::build_dock", 192, times, times);
  expect("fleet::try_to_buy", 328, times, times);
  expect("fleet::in_handler", 56, throws, throws);
  stop_at("done");
}
