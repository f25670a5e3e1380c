// Records stacks through the C++ library and through a landing pad.
#include <stdexcept>
#include <thread>

#include "record.h"

struct Guard {
  ~Guard() { record("cleanup"); }
};

extern "C" FRAME void fail() { throw std::runtime_error("expected"); }

extern "C" FRAME void guarded(void (*body)()) {
  Guard guard;
  body();
}

extern "C" FRAME void work() {
  record("thread");
  STAY();
}

int main() {
  std::thread(work).join();
  try {
    guarded(fail);
  } catch (const std::exception &) {
  }
}
