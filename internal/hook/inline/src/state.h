// The hook's memory. allocprof finds each `allocprof_` word by its name and reads or writes it
// through /proc/PID/mem; raise allocprof_abi when the meaning of one changes.
#pragma once
#include "layout.h"
#include "system.h"

#define SHARED __attribute__((visibility("protected")))

// One allocator function, or one that observe.h handles. package shape writes the last eight bytes.
struct hook {
  word entry;                           // where the exported symbol leads; unused when injected
  word next;                            // the real function
  word nothrow_variant;                 // does the same, but returns null where next would throw
  signed char size, count, block, out;  // positions of arguments, or -1
  bool leaf;
  bool throws : 1, nothrow_lacks_size : 1;  // the function returns the block and its size
  unsigned char observed : 6;  // an enum observed_function, or 0 for an allocator function
  bool in_place, frees_on_failure;
};
_Static_assert(offsetof(struct hook, entry) == HOOK_ENTRY, "see layout.h");
_Static_assert(offsetof(struct hook, next) == HOOK_NEXT, "see layout.h");
_Static_assert(offsetof(struct hook, nothrow_variant) == HOOK_NOTHROW, "see layout.h");

enum { LOADING, READY, DORMANT };
extern SHARED word allocprof_state;

// The settings. A thread rereads them when the epoch, whose low 48 bits are 0, has changed.
#define EPOCH_SHIFT 48
extern SHARED word allocprof_epoch, allocprof_interval;
extern SHARED word allocprof_period;  // nanoseconds a sample, above which they are thinned, or 0
// How to get a ring: the socket's name and its owner, the secret to send, and the size. The token
// is 0 if the process is to have none.
extern SHARED word allocprof_socket, allocprof_owner, allocprof_token, allocprof_segments;
// The secret name of the socket file, whose lowest bit selects its directory, or 0 if there is
// none.
extern SHARED word allocprof_socket_file;
extern SHARED word allocprof_sends_maps;  // see maps.h
// For how many nanoseconds the first sample of a new program without a ring waits for an attach.
extern SHARED word allocprof_attach_timeout;
// Until this monotonic time, a forked child without a ring waits too. allocprof keeps advancing it
// in the parent, so it expires if allocprof is dead or stopped.
extern SHARED word allocprof_wait_deadline;
extern SHARED word allocprof_wait_ended;  // no sample of this process waits any more
extern SHARED word allocprof_missed;      // a sample has found neither a ring nor probes
// The number of forks in progress. In a child, it is nonzero until that has tried to make its ring.
extern SHARED word allocprof_forking;
extern SHARED word allocprof_confirmed;  // allocprof probes the USDTs of this very process

// The vDSO's clock_gettime, and the end of what is worth copying of the main stack.
extern SHARED word allocprof_clock, allocprof_stack_top;
// Set if the vDSO answers for the precise clock only by a system call.
extern SHARED word allocprof_slow_clock;
// So much below a thread pointer is known not to be stack.
extern SHARED word allocprof_tls_bytes;
// Added to each thread's random state. It differs between the children of one parent.
extern SHARED word allocprof_seed;

// The thread pointer minus the pthread_t, where that is known.
extern __attribute__((visibility("hidden"))) word pthread_offset;

// The start of the library, which allocprof_own_end ends.
extern __attribute__((visibility("hidden"))) char __ehdr_start[];
// These bound what memory.S defines.
extern SHARED char allocprof_own[], allocprof_own_end[];

// Finds the real functions of a preloaded library.
void start(void);
// Copies allocprof_filter_count and the permissions to the environment, for the next exec.
void export_permissions(word permissions);
// hook.c defines these for preload.c.
void open_first_ring(void);
void send_final_maps(bool has_new_objects);
extern __attribute__((visibility("hidden"))) word real_free;
extern SHARED char allocprof_enter_any[];

static inline word now(int clock) {
  struct timespec time = {};
  ((int (*)(int, struct timespec *))allocprof_clock)(clock, &time);
  return time.seconds * 1000000000 + time.nanoseconds;
}
