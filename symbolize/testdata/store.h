#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))

INLINE void *reserve(size_t size) { return malloc(size + 16); }

INLINE void *grow(size_t size) { return reserve(2 * size); }
