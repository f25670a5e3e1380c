// APR's pools: one is kept, one is cleared, and one ends with its grandparent.
#include <apr_pools.h>

#include "expect.h"

enum { OBJECT = 1000, OBJECTS = 500 };

#define FILLER(name)                                                 \
  NAMED void name(apr_pool_t *pool) {                                \
    for (int i = 0; i < OBJECTS; i++) use(apr_palloc(pool, OBJECT)); \
  }
FILLER(kept)
FILLER(cleared)
FILLER(descendant)

int main(void) {
  apr_pool_t *pools[5];
  apr_pool_initialize();
  for (int i = 0; i < 5; i++) apr_pool_create(&pools[i], i > 2 ? pools[i - 1] : NULL);
  kept(pools[0]), cleared(pools[1]), descendant(pools[4]);
  apr_pool_clear(pools[1]);
  apr_pool_destroy(pools[2]);
  expect("kept", OBJECT, OBJECTS, OBJECTS);
  expect("cleared", OBJECT, OBJECTS, 0);
  expect("descendant", OBJECT, OBJECTS, 0);
}
