// The machine that runs a recipe, which internal/stack/recipe describes. BPF and the inline hook
// both include this, after defining INLINE and the kernel's integer types, and each defines
// read_memory.
#pragma once
#include "extent.h"

enum recipe_limits {
  RECIPE_INSTRUCTIONS = 192,
  RECIPE_STEPS = 14336,
  RECIPE_OUTPUT_BYTES = 16 << 10,
  RECIPE_DIGEST_BYTES = 256,
  // An aligned chunk never crosses a page.
  RECIPE_CHUNK_BYTES = 1024,
  RECIPE_SEEN_HASHES = 4096,
};

enum recipe_op {
  OP_END,
  OP_SET,
  OP_THREAD_POINTER,
  OP_STACK_POINTER,
  OP_OFFSET,
  OP_ADD,
  OP_SUBTRACT,
  OP_AND,
  OP_SHIFT,
  OP_LOAD,
  OP_EMIT,
  OP_COPY,
  OP_DIGEST,
  OP_JUMP,
  OP_JUMP_EQUAL,
  OP_JUMP_BELOW,
  OP_JUMP_SEEN,
  OP_STACK,
};

struct instruction {
  __u8 op, a, b, c;
  __u32 target;
  __u64 value;
};

struct recipe {
  struct instruction instructions[RECIPE_INSTRUCTIONS];
};

// A run starts with all of this zero, but for the two pointers.
struct machine_state {
  __u64 variables[8], thread_pointer, stack_pointer;
  __u64 next, used;
  // A copy takes a step for each chunk. Its length is at copy_head in the output.
  __u64 copy_from, copy_left, copy_head;
  struct extent stack;  // as far as the recipe has named it
};

struct machine {
  struct machine_state state;
  __u64 scratch[RECIPE_DIGEST_BYTES / 8 + 1];
  // The last chunk is only for the verifier, which cannot add two bounds.
  __u64 output[(RECIPE_OUTPUT_BYTES + RECIPE_CHUNK_BYTES) / 8];
};

INLINE bool read_memory(struct machine *m, void *to, __u64 bytes, __u64 address);

// Masks a value in a way that the compiler cannot drop, as the verifier needs to see it.
INLINE __u64 masked(__u64 value, __u64 mask) {
  __asm__ volatile("" : "+r"(value));
  return value & mask;
}

INLINE __u64 *output_word(struct machine *m, __u64 at) {
  return &m->output[masked(at, RECIPE_OUTPUT_BYTES - 8) / 8];
}

INLINE bool emit(struct machine *m, __u64 word) {
  if (m->state.used >= RECIPE_OUTPUT_BYTES) return false;
  *output_word(m, m->state.used) = word;
  m->state.used += 8;
  return true;
}

INLINE void copy_chunk(struct machine *m) {
  struct machine_state *s = &m->state;
  __u64 bytes = RECIPE_CHUNK_BYTES - s->copy_from % RECIPE_CHUNK_BYTES;
  if (bytes > s->copy_left) bytes = s->copy_left;
  bytes = masked(bytes - 1, RECIPE_CHUNK_BYTES - 1) + 1;
  __u64 *length = output_word(m, s->copy_head);
  char *to = (char *)m->output + masked(s->copy_head + 8 + *length, RECIPE_OUTPUT_BYTES - 1);
  if (read_memory(m, to, bytes, s->copy_from)) {
    *length += bytes;
    s->copy_from += bytes;
    s->copy_left -= bytes;
    s->used = s->copy_head + 8 + ((*length + 7) & -8ULL);
  } else {
    s->copy_left = 0;
  }
}

INLINE __u64 mix_word(__u64 hash, __u64 word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

INLINE __u64 digest(struct machine *m, __u64 hash, __u64 address, __u64 length) {
  hash = mix_word(hash, length);
  if (!length) return hash;
  if (length > RECIPE_DIGEST_BYTES) length = RECIPE_DIGEST_BYTES;
  length = masked(length - 1, RECIPE_DIGEST_BYTES - 1) + 1;
  m->scratch[length / 8] = 0;
  if (!read_memory(m, m->scratch, length, address)) return hash;
  for (__u64 word = 0; word < RECIPE_DIGEST_BYTES / 8; word++) {
    __u64 read = length;
    __asm__ volatile("" : "+r"(read));
    if (word * 8 >= read) break;
    hash = mix_word(hash, m->scratch[word]);
  }
  return hash;
}

// Runs one instruction, and says whether there are more. seen has RECIPE_SEEN_HASHES words.
INLINE bool recipe_step(struct machine *m, const struct recipe *recipe, __u64 *seen) {
  struct machine_state *s = &m->state;
  if (s->copy_left) return copy_chunk(m), true;
  __u64 next = masked(s->next++, 255);
  if (next >= RECIPE_INSTRUCTIONS) return false;
  const struct instruction *in = &recipe->instructions[next];
  __u64 *a = &s->variables[in->a & 7], b = s->variables[in->b & 7], value = in->value;
  bool jump = false;
  switch (in->op) {
    case OP_SET:
      *a = value;
      break;
    case OP_THREAD_POINTER:
      *a = s->thread_pointer;
      break;
    case OP_STACK_POINTER:
      *a = s->stack_pointer;
      break;
    case OP_OFFSET:
      *a = b + value;
      break;
    case OP_ADD:
      *a += b;
      break;
    case OP_SUBTRACT:
      *a -= b;
      break;
    case OP_AND:
      *a = b & value;
      break;
    case OP_SHIFT:
      *a = (__s64)value < 0 ? b >> (-value & 63) : b << (value & 63);
      break;
    case OP_LOAD:
      if (!read_memory(m, a, 8, b + value)) *a = 0;
      break;
    case OP_EMIT:
      return emit(m, *a);
    case OP_COPY: {
      s->copy_head = s->used;
      if (!emit(m, 0)) return false;
      __u64 length = s->variables[in->c & 7], room = RECIPE_OUTPUT_BYTES - s->used;
      if (length > value) length = value;
      s->copy_from = b;
      s->copy_left = length < room ? length : room;
      break;
    }
    case OP_DIGEST:
      *a = digest(m, *a, b, s->variables[in->c & 7]);
      break;
    case OP_JUMP:
      jump = true;
      break;
    case OP_JUMP_EQUAL:
      jump = *a == value;
      break;
    case OP_JUMP_BELOW:
      jump = *a < b;
      break;
    case OP_JUMP_SEEN: {
      __u64 *noted = &seen[masked(*a, RECIPE_SEEN_HASHES - 1)];
      jump = *noted == *a || s->used > RECIPE_OUTPUT_BYTES / 2;
      if (!jump) *noted = *a;
      if (!emit(m, jump)) return false;
      break;
    }
    case OP_STACK:
      if (*a == s->stack_pointer) {
        s->stack.bytes = b;
      } else {
        s->stack.far_start = *a, s->stack.far_bytes = b;
      }
      break;
    default:
      return false;
  }
  if (jump) s->next = in->target;
  return true;
}
