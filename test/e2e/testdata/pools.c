// Pools of small blocks, whose objects end with their blocks or with a reset. Some of
// the blocks that are freed are from before the attach.
#include "expect.h"

enum { BLOCK = 4096, OBJECT = 200, PER_BLOCK = 20, BLOCKS = 500, OBJECTS = BLOCKS * PER_BLOCK };

struct pool {
  char *blocks[BLOCKS];
  size_t current, used;
};

// Called through a pointer, as PostgreSQL's are, so that no analysis of the code can follow it.
NAMED static char *new_block(void) { return use(malloc(BLOCK)); }
static char *(*volatile grow)(void) = new_block;

NAMED void *pool_get(struct pool *pool, size_t size) {
  if (pool->used + size > BLOCK) pool->current++, pool->used = 0;
  if (!pool->blocks[pool->current]) pool->blocks[pool->current] = grow();
  return pool->blocks[pool->current] + (pool->used += size) - size;
}

// Can have a return probe, which hides its caller from the sample of its block.
NAMED void *pool_get_large(struct pool *pool, size_t size) { return use(malloc(2 * size)); }
NAMED void pool_clear(struct pool *pool) { pool->current = pool->used = 0; }

#define FILLER(name)                                               \
  NAMED void name(struct pool *pool) {                             \
    for (int i = 0; i < OBJECTS; i++) use(pool_get(pool, OBJECT)); \
  }
FILLER(kept)
FILLER(freed)
FILLER(cleared)
NAMED void large(struct pool *pool) { use(pool_get_large(pool, MIB)); }

int main(void) {
  static struct pool pools[3];
  for (int i = 0; i < BLOCKS / 2; i++) pools[1].blocks[i] = use(malloc(BLOCK));
  stop_at("ready");
  kept(&pools[0]), freed(&pools[1]), cleared(&pools[2]), large(&pools[0]);
  for (int i = 0; i < BLOCKS; i++) free(pools[1].blocks[i]);
  pool_clear(&pools[2]);
  expect("kept", OBJECT, OBJECTS, OBJECTS);
  expect("freed", OBJECT, OBJECTS, 0);
  expect("cleared", OBJECT, OBJECTS, 0);
  expect("large", MIB, 1, 1);
  stop_at("done");
}
