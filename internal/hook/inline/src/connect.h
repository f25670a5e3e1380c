// Gives a process its ring, and takes it away.
//
// The process makes the ring itself and sends it to allocprof's socket, with calls that never
// block. So a new process needs nothing from allocprof, and keeps no descriptor. It does so at its
// exec or fork, before it can enter a sandbox, or else at its first sample after an attach.
#pragma once
#include "maps.h"
#include "names.h"

extern SHARED word allocprof_attached;  // allocprof has written this very process's settings
extern SHARED word allocprof_unreachable;
// Why the last attempt to make a ring has failed, if another socket would not help.
extern SHARED word allocprof_ring_errno;
extern SHARED word allocprof_undelivered, allocprof_undelivered_bytes;
// A ring's address plus its number of segments. A retired one stays mapped until the next is made.
extern SHARED word allocprof_ring, allocprof_retired;

#define SEGMENTS_MASK 0xfffUL

struct socket_address {
  unsigned short family;
  char path[64];
};

static inline struct writer writer_of(word ring) {
  return (struct writer){(struct ring *)(ring & ~SEGMENTS_MASK), ring & SEGMENTS_MASK};
}

static char *append_text(char *to, const char *text) {
  while (*text) *to++ = *text++;
  return to;
}

static char *append_hex(char *to, word number) {
  for (int shift = 60; shift >= 0; shift -= 4) *to++ = "0123456789abcdef"[number >> shift & 15];
  return to;
}

// Appends the name of allocprof's abstract socket, or of the directory with its socket file.
// package ring makes the same names.
static char *append_socket_name(char *to, word socket_file) {
  if (socket_file) to = append_text(to, socket_file & 1 ? "/tmp/" : "/dev/shm/");
  return append_hex(append_text(to, "allocprof."), LOAD(allocprof_socket));
}

// Reports whether allocprof is neither dead nor stopped, with only calls that the dynamic loader
// makes. Its directory outlives a SIGKILL, so it writes the monotonic time to a file in there.
static bool has_recent_heartbeat(void) {
  enum { ENOENT = 2 };
  const word max_age = 2000000000, max_clock_lag = 100000000;
  word socket_file = LOAD(allocprof_socket_file), time = 0;
  if (!socket_file) return false;
  char path[64];
  *append_text(append_socket_name(path, socket_file), "/heartbeat") = 0;
  long file = open_file(path);
  if (file < 0) return file != -ENOENT;
  system_call(READ, file, (word)&time, sizeof time, 0);
  system_call(CLOSE, file, 0, 0, 0);
  return now(CLOCK_MONOTONIC_COARSE) + max_clock_lag - time < max_age;
}

// Returns 0 or a negated errno.
static long connect_socket(long socket, word socket_file) {
  struct socket_address address;
  address.family = AF_UNIX, address.path[0] = 0;
  char *end = append_socket_name(address.path + !socket_file, socket_file);
  if (socket_file) end = append_hex(append_text(end, "/"), socket_file);
  return system_call(CONNECT, socket, (word)&address, end - (char *)&address, 0);
}

// Anybody may bind a socket's name once allocprof has exited, and the ring holds copies of stacks.
// In a user namespace, all unmapped users have the same ID, which is trusted only behind a secret
// name.
static bool is_trusted(long socket, bool has_secret_name) {
  enum { OVERFLOW_UID = 65534 };
  struct {
    unsigned pid, uid, gid;
  } peer;
  unsigned size = sizeof peer;
  if (system_call6(GETSOCKOPT, socket, SOL_SOCKET, SO_PEERCRED, (word)&peer, (word)&size, 0)) {
    return false;
  }
  if (peer.uid == LOAD(allocprof_owner)) return true;
  return peer.uid == OVERFLOW_UID ? has_secret_name : peer.uid == system_call(GETEUID, 0, 0, 0, 0);
}

enum { EPERM = 1, EAGAIN = 11, EACCES = 13, EFBIG = 27, EAFNOSUPPORT = 97, ECONNREFUSED = 111 };

// Connects to the socket file, or with 0 to the abstract socket. Returns the socket or a negated
// errno. -EACCES says that the address does not lead to allocprof.
static long connect_to_profiler(word socket_file) {
  long socket = system_call(SOCKET, AF_UNIX, SOCKET_TYPE, 0, 0);
  STORE(allocprof_ring_errno, socket < 0 ? -socket : 0);
  if (socket < 0) return socket;
  long error = connect_socket(socket, socket_file);
  if (!error && is_trusted(socket, socket_file != 0)) return socket;
  system_call(CLOSE, socket, 0, 0, 0);
  // A socket file without a listener was left by an allocprof that has died.
  if (socket_file && error == -ECONNREFUSED) STORE(allocprof_wait_ended, true);
  return error == -EAGAIN ? error : -EACCES;
}

// A ring takes at most 0.5% of a limit on the address space. In a process that locks its memory it
// has one segment, since mlockall counts every mapping against RLIMIT_MEMLOCK and makes it
// resident.
static word limit_segments(word segments, word file_limit) {
  if (LOAD(allocprof_locked)) return 1;
  word space = soft_limit(RLIMIT_AS) / 200, max_bytes = space < file_limit ? space : file_limit;
  if (segments > MAX_SEGMENTS) segments = MAX_SEGMENTS;
  while (segments > 1 && ring_bytes(segments) > max_bytes) segments /= 2;
  return segments;
}

// Returns 0 if even the smallest ring exceeds RLIMIT_FSIZE, which would raise a signal.
static word affordable_segments(void) {
  if (locks_new_mappings()) STORE(allocprof_locked, true);
  word file_limit = soft_limit(RLIMIT_FSIZE);
  word segments = limit_segments(LOAD(allocprof_segments), file_limit);
  return ring_bytes(segments) <= file_limit ? segments : 0;
}

// Returns 0 if it fails.
static word map_ring(long file, word segments) {
  word size = ring_bytes(segments);
  if (system_call(FTRUNCATE, file, size, 0, 0) ||
      system_call(FCNTL, file, F_ADD_SEALS, RING_SEALS, 0)) {
    return 0;
  }
  long address = system_call6(MMAP, 0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (address < 0) return 0;
  system_call(MADVISE, address, size, MADV_DONTFORK, 0);
  system_call(MADVISE, address, size, MADV_DONTDUMP, 0);
  system_call(MADVISE, address, size, MADV_NOHUGEPAGE, 0);
  if (LOAD(allocprof_locked) && is_permitted(MAY_UNLOCK)) system_call(MUNLOCK, address, size, 0, 0);
  return address + segments;
}

static bool send_file(long socket, int file, word token) {
  enum { SCM_RIGHTS = 1 };
  struct {
    word length;
    int level, type, file;
  } rights = {20, SOL_SOCKET, SCM_RIGHTS, file};
  struct span data = {(word)&token, sizeof token};
  word message[7] = {0, 0, (word)&data, 1, (word)&rights, sizeof rights};
  return system_call(SENDMSG, socket, (word)message, MSG_NOSIGNAL, 0) == sizeof token;
}

static void retire(word ring) {
  word expected = ring;
  if (!REPLACE(allocprof_ring, expected, 0)) return;
  STORE(writer_of(ring).ring->left, true);
  STORE(allocprof_retired, ring);
}

// Other threads may write to the ring before it is sent. If one of them was quicker, its ring
// serves.
static void share_ring(long socket, word token) {
  word segments = affordable_segments(), none = 0;
  if (!segments) {
    STORE(allocprof_ring_errno, EFBIG);
    return STORE(allocprof_unreachable, true);
  }
  long file =
      system_call(MEMFD_CREATE, (word) "allocprof-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING, 0, 0);
  if (file < 0) return STORE(allocprof_ring_errno, -file);
  word mapped = map_ring(file, segments);
  struct writer w = writer_of(mapped);
  if (mapped) {
    w.ring->token = token, w.ring->born = read_clock(true);
    w.ring->origin = LOAD(allocprof_state) == LOADING ? SINCE_EXEC
                     : LOAD(allocprof_attached)       ? SINCE_ATTACH
                                                      : SINCE_FORK;
    w.ring->parent = system_call(GETPPID, 0, 0, 0, 0);
    system_call(PRCTL, PR_GET_NAME, (word)w.ring->name, 0, 0);
    word thread_id = find_thread_id();
    set_thread_name(thread_id, w.ring->name);
    COUNT(allocprof_seed, w.ring->born * HASH + thread_id);
    if (LOAD(allocprof_sends_maps)) write_maps(w, true);
    if (!REPLACE(allocprof_ring, none, mapped)) {
      system_call(MUNMAP, (word)w.ring, ring_bytes(segments), 0, 0);
    } else if (send_file(socket, file, token)) {
      STORE(w.ring->no_ring.samples, TAKE(allocprof_undelivered));
      STORE(w.ring->no_ring.bytes, TAKE(allocprof_undelivered_bytes));
    } else {
      retire(mapped);
    }
  }
  system_call(CLOSE, file, 0, 0, 0);
}

// Unmaps the retired ring, unless another thread may still write to it.
static void unmap_retired_ring(void) {
  word retired = LOAD(allocprof_retired);
  if (!retired || __atomic_load_n(&allocprof_users, __ATOMIC_SEQ_CST) != 1 ||
      !REPLACE(allocprof_retired, retired, 0)) {
    return;
  }
  struct writer w = writer_of(retired);
  system_call(MUNMAP, (word)w.ring, ring_bytes(w.segments), 0, 0);
}

// A thread that has disabled rdtsc before the hook was injected faults in the precise clock.
static void check_clock(void) {
  int mode = 0;
  system_call(PRCTL, PR_GET_TSC, (word)&mode, 0, 0);
  if (mode == PR_TSC_SIGSEGV) deny(MAY_READ_CLOCK);
}

// Any failure but a refusal may pass, so the next sample tries again.
static __attribute__((noinline)) void make_ring(word token) {
  if (!verify_permission(MAY_MAP | MAY_CONNECT)) {
    if (!LOAD(allocprof_suspensions)) STORE(allocprof_unreachable, true);
    return;
  }
  unmap_retired_ring();
  check_clock();
  // A forked child must not find its parent's ring.
  bool detects_fork = wipe_on_fork((word)allocprof_own, allocprof_own_end - allocprof_own);
  long socket = detects_fork ? connect_to_profiler(0) : -EPERM;
  word socket_file = LOAD(allocprof_socket_file);
  if (socket == -EACCES && socket_file) socket = connect_to_profiler(socket_file);
  if (socket >= 0) {
    share_ring(socket, token);
    system_call(CLOSE, socket, 0, 0, 0);
  } else if (socket == -EACCES || socket == -EPERM || socket == -EAFNOSUPPORT) {
    STORE(allocprof_unreachable, true);
  }
}

// Reports whether the reader has been dead or stopped for long, and the ring has taken enough
// memory.
static bool is_abandoned(struct writer w) {
  enum { UNATTENDED_SEGMENTS = 4 };
  const long timeout_nanoseconds = 10000000000;
  if (w.segments <= UNATTENDED_SEGMENTS || !LOAD(w.ring->used[UNATTENDED_SEGMENTS])) return false;
  long waited = now(CLOCK_MONOTONIC_COARSE) - LOAD(w.ring->waiting_since);
  return LOAD(w.ring->last) && waited > timeout_nanoseconds;
}

// Begins a critical section, which the caller ends. The writer has no ring if there is none and
// `create` is not set, or if none can be made.
static struct writer begin_writing(bool create) {
  begin_critical_section();
  word ring = __atomic_load_n(&allocprof_ring, __ATOMIC_SEQ_CST), token = LOAD(allocprof_token);
  if (ring) {
    struct ring *header = writer_of(ring).ring;
    bool current = token && header->token == token;
    if (current && !LOAD(header->closed)) return writer_of(ring);
    if (current) STORE(allocprof_unreachable, true);
    retire(ring);
  }
  if (create && token && !LOAD(allocprof_unreachable)) make_ring(token);
  return writer_of(LOAD(allocprof_ring));
}

static void open_ring(void) {
  begin_writing(true);
  end_critical_section();
}

// Unmaps the segments that the process can no longer afford. The reader has its own mapping, so it
// still gets their records.
static void shrink_ring(void) {
  begin_critical_section();
  word ring = LOAD(allocprof_ring);
  struct writer w = writer_of(ring);
  bool has_mappings = (ring || LOAD(allocprof_retired)) && verify_permission(MAY_MAP);
  word segments = has_mappings ? limit_segments(w.segments, -1) : w.segments;
  bool shrinks = segments < w.segments && REPLACE(allocprof_ring, ring, (word)w.ring + segments);
  if (has_mappings && wait_for_critical_sections(1)) {
    unmap_retired_ring();
    word tail_bytes = (w.segments - segments) * SEGMENT_BYTES;
    if (shrinks) system_call(MUNMAP, (word)w.ring + ring_bytes(segments), tail_bytes, 0, 0);
  }
  end_critical_section();
}
