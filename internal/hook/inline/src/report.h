// Reports samples and frees: to the ring, and to the USDTs. allocprof probes those only in a
// process that can have no ring; other tools may at any time.
#pragma once
#include "blocks.h"
#include "capture.h"
#include "connect.h"
#include "names.h"
#include "probes.h"
#include "sampler.h"
#include "stack.h"
#include "threads.h"

extern SHARED word allocprof_overflowed, allocprof_overflowed_bytes;

#define MAX_MOVE_NANOSECONDS 100000000

// What the entry code keeps on the stack.
struct entry {
  word args[8];
  word saved[SAVED_REGISTERS];  // the callee-saved registers, in the order of package ring
  word hook;
  word return_address;
};
_Static_assert(offsetof(struct entry, hook) == ENTRY_HOOK, "see layout.h");
_Static_assert(offsetof(struct entry, return_address) == ENTRY_BYTES, "see layout.h");

struct sample {
  word block, size, weight;
  const struct entry *entry;
  struct thread *thread;
  struct writer writer;
  struct sample_record *record;
};

static void report_free(struct writer w, word block) {
  probe_free(block);
  if (!w.ring) return;
  struct record *record = reserve(w, sizeof *record, ROOM_FOR_FREES);
  if (!record) return (void)COUNT(w.ring->lost_frees, 1);
  record->kind = RECORD_FREE, record->block = block;
  publish(w, record);
}

// Thins as the ring fills, so that it hardly ever is full. Large blocks are spared, as by thin.
static bool survives_pressure(struct sample *s, word bytes) {
  enum { LARGE_BLOCK_BITS = 19 };
  struct place place = {};
  word fullness = find_place(s->writer, bytes, &place);
  word spared = ROOM_FOR_ALL - 1 + floor_log2(s->size >> LARGE_BLOCK_BITS | 1);
  word shift = fullness > spared ? fullness - spared : 0;
  bool survives = !shift || !(next_random(s->thread) & ((1UL << shift) - 1));
  s->weight = survives ? s->weight << shift : 0;
  return survives;
}

// Appends the stack that a recipe has named, in a larger cell if need be. Returns the bytes now
// used.
static word add_far_stack(struct sample *s, word used, struct extent named) {
  word bytes = named.far_bytes < MAX_STACK_BYTES / 2 ? named.far_bytes : MAX_STACK_BYTES / 2;
  struct record *cell = &s->record->record;
  if (used + bytes > cell->bytes) {
    struct record *larger = reserve(s->writer, used + bytes, ROOM_FOR_STACKS);
    if (!larger) return used;
    unsigned size = larger->bytes;
    copy_words(larger, cell, used / 8);
    larger->bytes = size, s->record = (struct sample_record *)larger;
    cell->kind = RECORD_VOID;
    publish(s->writer, cell);
  }
  struct sample_record *r = s->record;
  r->far_at = used, r->far_start = named.far_start;
  r->far_bytes = read_unknown_memory((char *)r + used, named.far_start, bytes);
  return used + r->far_bytes;
}

// Returns false if the sample is thinned out, or lost.
static bool make_record(struct sample *s) {
  struct writer w = s->writer;
  word sp = (word)(&s->entry->return_address + 1);
  struct plan plan = plan_stack(sp);
  word bytes = sizeof *s->record + plan.extent.bytes + plan.extent.far_bytes;
  if (is_abandoned(w)) return count_loss(&w.ring->no_room, s->weight), false;
  if (!survives_pressure(s, bytes)) return false;
  word room = has_recipe() && is_permitted(MAY_COPY) ? sizeof(struct run) : 0;
  struct record *cell = reserve(w, bytes + room, ROOM_FOR_STACKS);
  bool has_stack = cell;
  cell = cell ?: reserve(w, sizeof *s->record, ROOM_FOR_SAMPLES);
  if (!cell) return count_loss(&w.ring->no_room, s->weight), false;

  struct sample_record *r = s->record = (struct sample_record *)cell;
  cell->kind = RECORD_SAMPLE, cell->block = s->block;
  r->size = s->size, r->weight = s->weight, r->moved_from = 0;
  r->thread_id = get_thread_id(thread_pointer());
  get_thread_name(r->thread_id, r->thread);
  if (!has_stack) return true;
  r->pc = s->entry->return_address, r->sp = sp;
  copy_words(r->saved, s->entry->saved, SAVED_REGISTERS);
  struct extent copied = copy_stack((char *)(r + 1), &plan);
  cell->flags = HAS_STACK, cell->length = copied.bytes;
  r->far_at = sizeof *r + copied.bytes, r->far_bytes = copied.far_bytes,
  r->far_start = copied.far_start;
  word used = r->far_at + r->far_bytes;
  r->captured_at = r->captured_bytes = 0;
  if (room) {
    struct run *run = (void *)r + used;
    capture(run, &plan);
    r->captured_at = (word)run->machine.output - (word)r;
    r->captured_bytes = run->machine.state.used;
    used = r->captured_at + r->captured_bytes;
    if (!r->far_bytes) used = add_far_stack(s, used, run->machine.state.stack);
  } else if (has_recipe()) {
    cell->flags |= NOT_CAPTURED;
  }
  if (room || used < bytes) shrink(w, &s->record->record, used);
  return true;
}

// The last block at this address may be one that a realloc has freed, but not yet reported. That
// has to come first. Returns false if there is no room, or the other thread does not finish its
// report.
static bool remember_block(struct sample *s) {
  word since = 0, block = s->block;
  for (word *slot; (slot = find_block(block));) {
    if (change_state(slot, block, MOVING, LIVE)) return report_free(s->writer, block), true;
    if (LOAD(*slot) == (block ^ LIVE)) {
      if (s->record) s->record->record.flags |= REPLACES;
      return true;
    }
    word time = now(CLOCK_MONOTONIC_COARSE);
    since = since ?: time;
    if (time - since > MAX_MOVE_NANOSECONDS) return false;
    relax();
  }
  return add_block(block);
}

// A sample is reported only if its free will be. in_table says that it has a slot already.
static bool admit(struct sample *s, bool in_table) {
  if (!s->block || !s->weight) return false;
  if (s->writer.ring) {
    if (!make_record(s)) return false;
  } else if (!LOAD(allocprof_confirmed)) {
    if (!LOAD(allocprof_token)) return false;  // the run ended during the call
    COUNT(allocprof_undelivered, 1), COUNT(allocprof_undelivered_bytes, s->weight);
    return false;
  }
  if (in_table || remember_block(s)) return true;
  if (s->record) {
    count_loss(&s->writer.ring->table_full, s->weight);
    s->record->record.kind = RECORD_VOID;
    publish(s->writer, &s->record->record);
  } else {
    COUNT(allocprof_overflowed, 1), COUNT(allocprof_overflowed_bytes, s->weight);
  }
  return false;
}

// `old` is the sampled block that a realloc has turned into this one, or 0.
static void report_sample(struct sample *s, word old) {
  if (old) {
    probe_realloc_begin(old);
    probe_realloc_end(s->block, s->size, s->weight);
  } else {
    // A sample of no bytes has had a weight of 1 so far, to tell it from no sample.
    probe_alloc(s->block, s->size, s->size ? s->weight : 0);
  }
  if (!s->record) return;
  s->record->moved_from = old;
  publish(s->writer, &s->record->record);
  if (!LOAD(allocprof_maps_due)) STORE(allocprof_maps_due, true);
}

// `old` is a sampled block that the call has freed, or 0. Its slot stays until its end is reported.
static __attribute__((noinline)) void report_call(struct sample *s, word old) {
  s->writer = begin_writing(s->block && s->weight);
  word *slot = find_block(old);
  bool in_place = s->block == old && change_state(slot, old, MOVING, MOVED);
  bool admitted = admit(s, in_place);
  if (s->block && s->weight) charge_rate(identify_site(&s->entry->return_address, s->size));
  bool moved = in_place || change_state(slot, old, MOVING, MOVED);
  bool follows = moved && admitted && s->size;
  if (moved && !follows) report_free(s->writer, old);
  if (admitted) report_sample(s, follows ? old : 0);
  if (in_place && admitted) {
    change_state(slot, old, MOVED, LIVE);
  } else if (moved) {
    remove_block(slot, old, MOVED);
  }
  end_critical_section();
}
