// Tells a profiler with no privilege what code the process has. It reads /proc itself while the
// process runs, but may come too late: after an exit, or once a library has been unloaded.
#pragma once
#include "ring.h"

extern SHARED word allocprof_maps_due;  // there has been a sample since the last such record

#define MAX_MAPS_BYTES (256 << 10)

// Moves the whole lines of text[*kept:end] that are of executable mappings down to *kept, and then
// what is left of the last line. Returns the new end.
static word keep_code_lines(char *text, word *kept, word end) {
  word to = *kept, spaces = 0;
  bool executable = false;
  for (word from = *kept; from < end; from++) {
    char c = text[to++] = text[from];
    spaces += c == ' ';
    executable |= spaces == 1 && c == 'x';
    if (c != '\n') continue;
    if (executable) *kept = to;
    to = *kept, spaces = 0, executable = false;
  }
  return to;
}

// The record serves the samples before it. With none of those, it needs no text, unless the
// destructors of a library that is being unloaded may yet allocate.
static __attribute__((noinline)) void write_maps(struct writer w, bool needs_text) {
  enum { CHUNK = 4096 };
  bool with_text = TAKE(allocprof_maps_due) || needs_text;
  struct record *record = reserve(w, with_text ? MAX_MAPS_BYTES : sizeof *record, ROOM_FOR_SAMPLES);
  if (!record) return;
  char *text = (char *)(record + 1);
  word kept = 0, end = 0;
  long file = with_text ? open_file("/proc/self/maps") : -1;
  while (file >= 0 && sizeof *record + end + CHUNK <= MAX_MAPS_BYTES) {
    long count = system_call(READ, file, (word)text + end, CHUNK, 0);
    if (count <= 0) break;
    end = keep_code_lines(text, &kept, end + count);
  }
  if (file >= 0) system_call(CLOSE, file, 0, 0, 0);
  record->kind = RECORD_MAPS, record->length = kept;
  shrink(w, record, sizeof *record + kept);
  publish(w, record);
}
