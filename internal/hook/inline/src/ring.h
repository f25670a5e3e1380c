// The ring: memory that a process shares with allocprof, and puts its records in. package ring has
// the same layout, and reads it.
//
// A writer takes a cell from the lowest segment that has room, fills it, and pushes it on a list.
// Each step is one compare-and-swap, so the list is in the order of the pushes, and a writer that
// is stopped, killed or interrupted holds up nobody: its cell is just never read. The reader takes
// the whole list at once, and empties a segment when it has read all of its cells. While it keeps
// up, only the first few pages are ever touched.
#pragma once
#include "permissions.h"

#define HEADER_BYTES (64 << 10)
#define SEGMENT_BYTES (512 << 10)
#define MAX_SEGMENTS 512
#define NAME_BYTES 16
#define SAVED_REGISTERS 12

// In 32nds of the ring. Past the first, each one halves a sample's chance.
enum { ROOM_FOR_ALL = 16, ROOM_FOR_STACKS = 27, ROOM_FOR_SAMPLES = 28, ROOM_FOR_FREES = 32 };

// Since when a process has been sampling.
enum { SINCE_ATTACH, SINCE_FORK, SINCE_EXEC };

struct tally {
  word samples, bytes;
};

struct ring {
  word last;           // the offset of the latest record, or 0 if the reader has taken them all
  word waiting_since;  // when the list was last found empty
  word token;
  word closed;          // by the reader
  word left;            // the process has stopped using it
  word sandboxed;       // the children that it forks from now on cannot make a ring
  word loads, unloads;  // counts of dlopen and dlclose calls
  word lost_frees;
  struct tally no_ring, no_room, table_full;
  // The rest is set before the reader sees it.
  word born, origin, parent;
  char name[NAME_BYTES];
  unsigned used[MAX_SEGMENTS];
};

enum { RECORD_VOID, RECORD_SAMPLE, RECORD_FREE, RECORD_MAPS };
enum { REPLACES = 1, HAS_STACK = 2, NOT_CAPTURED = 4, BOUNDS_TIME = 8 };

struct record {
  unsigned previous, bytes;
  unsigned short kind, flags;
  unsigned length;  // of the stack or text that follows
  word time, block;
};

struct sample_record {
  struct record record;
  word size, weight, moved_from;
  char thread[NAME_BYTES];  // empty if the reader must look it up
  word pc, sp, saved[SAVED_REGISTERS];
  unsigned captured_at, captured_bytes;  // the output of the recipe, in this cell
  unsigned far_at, far_bytes;            // and the far part of the stack
  word far_start;
  word thread_id;  // in the process's PID namespace, or 0 if unknown
};

// A ring in use. The target may have scribbled on it, so its size is kept apart.
struct writer {
  struct ring *ring;
  word segments;
};

// A place for a record, which is not yet taken.
struct place {
  word segment;
  unsigned used;
};

static inline word ring_bytes(word segments) { return HEADER_BYTES + segments * SEGMENT_BYTES; }

static inline word cell_bytes(word bytes) { return (bytes + 31) & -32; }

// Returns how full the ring is up to the first place that has room, in 32nds.
static word find_place(struct writer w, word bytes, struct place *place) {
  for (; place->segment < w.segments; place->segment++) {
    place->used = LOAD(w.ring->used[place->segment]);
    if (place->used + bytes <= SEGMENT_BYTES) break;
  }
  if (place->segment == w.segments) return 32;
  return (place->segment * SEGMENT_BYTES + place->used) * 32 / (w.segments * SEGMENT_BYTES);
}

// Returns null if the ring is that many 32nds full.
static struct record *reserve(struct writer w, word bytes, word room) {
  struct place place = {};
  bytes = cell_bytes(bytes);
  while (find_place(w, bytes, &place) < room) {
    if (!REPLACE(w.ring->used[place.segment], place.used, place.used + bytes)) continue;
    struct record *record = (void *)w.ring + ring_bytes(place.segment) + (place.used & -32);
    *record = (struct record){.bytes = bytes};
    return record;
  }
  return NULL;
}

// Gives back the end of a cell, unless another has been taken after it.
static void shrink(struct writer w, struct record *record, word bytes) {
  word offset = (word)record - (word)w.ring - HEADER_BYTES, start = offset % SEGMENT_BYTES;
  unsigned end = start + record->bytes;
  bytes = cell_bytes(bytes);
  if (REPLACE(w.ring->used[offset / SEGMENT_BYTES], end, start + bytes)) record->bytes = bytes;
}

// The precise clock may need rdtsc or a system call. The coarse one is late by a tick at most, and
// a record must not seem older than the code that it names.
static inline word read_clock(bool precise) {
  enum { LONGEST_TICK = 10000000 };
  return precise && is_permitted(MAY_READ_CLOCK) ? now(CLOCK_MONOTONIC)
                                                 : now(CLOCK_MONOTONIC_COARSE) + LONGEST_TICK;
}

static void publish(struct writer w, struct record *record) {
  bool precise = !LOAD(allocprof_slow_clock) || record->flags & BOUNDS_TIME;
  word time = record->time = read_clock(precise), last = LOAD(w.ring->last);
  do {
    record->previous = last;
  } while (!REPLACE(w.ring->last, last, (word)record - (word)w.ring));
  if (!last) STORE(w.ring->waiting_since, time);
}

// Tells the reader that the records so far, whose coarse times may lie ahead, were made before now.
static inline void publish_time_bound(struct writer w) {
  struct record *record = reserve(w, sizeof *record, ROOM_FOR_SAMPLES);
  if (!record) return;
  record->flags = BOUNDS_TIME;
  publish(w, record);
}

static inline void count_loss(struct tally *tally, word weight) {
  COUNT(tally->samples, 1), COUNT(tally->bytes, weight);
}
