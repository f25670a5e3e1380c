// Calls the functions of newer.c.
#include "common.h"

struct sized {
  void *block;
  size_t size;
};

void *mi_theap_malloc(void *, size_t), *mi_theap_calloc(void *, size_t, size_t);
void *mi_theap_realloc(void *, void *, size_t), *mi_urealloc(void *, size_t, size_t *, size_t *);
void *mi_umalloc(size_t, size_t *), *mi_ucalloc(size_t, size_t, size_t *);
void mi_ufree(void *, size_t *), mi_free_small(void *);
struct sized __size_returning_new(size_t), __alloc_token_1___size_returning_new(size_t);
struct sized __size_returning_new_aligned_hot_cold(size_t, size_t, char);
void *__alloc_token_1__Znwm(size_t), *__alloc_token_0_calloc(size_t, size_t);

static void *kept(size_t size, void *block) { return expect(size, 1, 1), block; }
static void *freed(size_t size, void *block) { return expect(size, 1, 0), block; }

static void kept_sized(size_t size, size_t least, struct sized result) {
  REQUIRE(kept(size, result.block) && least <= result.size && result.size <= size + 7);
}

int main(void) {
  size_t usable;
  pause_at("ready");
  kept(5002, mi_theap_realloc(&usable, freed(5001, mi_theap_malloc(&usable, 5001)), 5002));
  mi_free_small(freed(5004, mi_theap_calloc(&usable, 2, 2502)));
  kept(5006, mi_urealloc(freed(5005, mi_umalloc(5005, &usable)), 5006, NULL, &usable));
  REQUIRE(usable == 5006);
  mi_ufree(freed(5008, mi_ucalloc(2, 2504, &usable)), &usable);
  kept_sized(6001, 6008, __size_returning_new(6001));
  kept_sized(6002, 6009, __size_returning_new_aligned_hot_cold(6002, 64, 1));
  kept_sized(6003, 6003, __alloc_token_1___size_returning_new(6003));
  kept(6004, __alloc_token_1__Znwm(6004));
  free(freed(6006, __alloc_token_0_calloc(2, 3003)));
  pause_at("done");
}
