// Looks symbols up in the loaded objects. dlsym would allocate, and would change what dlerror says.
#pragma once
#include "system.h"

struct segment {
  unsigned type, flags;
  word offset, address, physical, file_size, size, align;
};

struct symbol {
  unsigned name;
  unsigned char info, other;
  unsigned short section;
  word value, size;
};

struct relocation {
  word address;
  unsigned type, symbol;
  word addend;
};

// The start of struct dl_phdr_info.
struct loaded {
  word base;
  const char *path;
  const struct segment *segments;
  unsigned short segment_count;
  word load_count;  // of all objects so far
};

enum { PT_LOAD = 1, PT_DYNAMIC, PT_TLS = 7, PT_GNU_RELRO = 0x6474e552, PF_X = 1, PF_W };
enum { STB_WEAK = 2, STT_GNU_IFUNC = 10 };
enum { DT_HASH = 4, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ };
enum { DT_GNU_HASH = 0x6ffffef5, DT_RELACOUNT = 0x6ffffff9 };

struct object {
  word base;
  const char *strings;
  struct symbol *symbols;
  const unsigned *gnu_hash, *sysv_hash;
};

static const struct segment *find_segment(const struct loaded *loaded, unsigned type) {
  for (int i = 0; i < loaded->segment_count; i++) {
    if (loaded->segments[i].type == type) return &loaded->segments[i];
  }
  return NULL;
}

static const struct segment *segment_at(const struct loaded *loaded, word address) {
  for (int i = 0; i < loaded->segment_count; i++) {
    const struct segment *s = &loaded->segments[i];
    if (s->type == PT_LOAD && address - loaded->base - s->address < s->size) return s;
  }
  return NULL;
}

static word dynamic_value(const struct loaded *loaded, word tag) {
  const struct segment *dynamic = find_segment(loaded, PT_DYNAMIC);
  if (!dynamic) return 0;
  for (const word *entry = (word *)(loaded->base + dynamic->address); entry[0]; entry += 2) {
    if (entry[0] == tag) return entry[1];
  }
  return 0;
}

// glibc has added the base to these; musl has not.
static void *dynamic_pointer(const struct loaded *loaded, word tag) {
  word value = dynamic_value(loaded, tag);
  return (void *)(value && value < loaded->base ? value + loaded->base : value);
}

static struct object read_object(const struct loaded *loaded) {
  return (struct object){loaded->base, dynamic_pointer(loaded, DT_STRTAB),
                         dynamic_pointer(loaded, DT_SYMTAB), dynamic_pointer(loaded, DT_GNU_HASH),
                         dynamic_pointer(loaded, DT_HASH)};
}

// Returns what follows the prefix, or null if the text does not start with it.
static const char *after(const char *text, const char *prefix) {
  while (*prefix) {
    if (*text++ != *prefix++) return NULL;
  }
  return text;
}

static bool equal(const char *text, const char *other) {
  const char *rest = after(text, other);
  return rest && !*rest;
}

static bool defines(const struct object *object, unsigned index, const char *name) {
  const struct symbol *symbol = &object->symbols[index];
  return equal(object->strings + symbol->name, name) && symbol->section;
}

static unsigned gnu_hash(const char *name) {
  unsigned hash = 5381;
  while (*name) hash = hash * 33 + (unsigned char)*name++;
  return hash;
}

static unsigned search_gnu(const struct object *object, const char *name, unsigned hash) {
  const unsigned *header = object->gnu_hash;
  unsigned bucket_count = header[0], first = header[1], bloom_words = header[2];
  const word *bloom = (word *)(header + 4);
  if (!bucket_count || !(bloom[hash / 64 & (bloom_words - 1)] >> hash % 64 & 1)) return 0;
  const unsigned *buckets = (unsigned *)(bloom + bloom_words), *chain = buckets + bucket_count;
  for (unsigned i = buckets[hash % bucket_count]; i; i = chain[i - first] & 1 ? 0 : i + 1) {
    if ((chain[i - first] | 1) == (hash | 1) && defines(object, i, name)) return i;
  }
  return 0;
}

static unsigned search_sysv(const struct object *object, const char *name) {
  unsigned hash = 0, bucket_count = object->sysv_hash[0];
  for (const char *c = name; *c; c++) {
    hash = (hash << 4) + (unsigned char)*c;
    hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
  }
  const unsigned *buckets = object->sysv_hash + 2, *chain = buckets + bucket_count;
  unsigned i = bucket_count ? buckets[hash % bucket_count] : 0;
  while (i && !defines(object, i, name)) i = chain[i];
  return i;
}

static struct symbol *find_hashed(const struct object *object, const char *name, unsigned hash) {
  unsigned index = object->gnu_hash    ? search_gnu(object, name, hash)
                   : object->sysv_hash ? search_sysv(object, name)
                                       : 0;
  return index ? &object->symbols[index] : NULL;
}

static struct symbol *find_symbol(const struct object *object, const char *name) {
  return find_hashed(object, name, gnu_hash(name));
}
