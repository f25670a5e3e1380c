// Runs a process's recipe at a sample. The output goes to the ring, just before the sample.
#pragma once
#include "ring.h"
// After the types that it needs.
#include "recipe.h"

// The time and the stack pointer tell which sample it belongs to. It ends where the output does.
struct capture_event {
  struct event event;
  struct machine machine;
};

// Each CPU has several, since a uprobe program can be preempted. It cannot change CPUs.
enum { WORKSPACES_PER_CPU = 4 };
struct workspace {
  __u64 users;
  struct capture_event capture;
};
TABLE(workspaces, ARRAY, 0, __u32, struct workspace);

TABLE(recipes, HASH, BPF_F_NO_PREALLOC, __u32, struct recipe);

struct seen_hashes {
  __u64 hashes[RECIPE_SEEN_HASHES];
};
TABLE(seen_hashes, ARRAY, 0, __u32, struct seen_hashes);

INLINE bool read_memory(struct machine *m, void *to, __u64 bytes, __u64 address) {
  return !bpf_probe_read_user(to, bytes, (void *)address);
}

struct run {
  struct machine *machine;
  const struct recipe *recipe;
  __u64 *seen;
};

static long run_step(__u64 index, struct run *run) {
  return !recipe_step(run->machine, run->recipe, run->seen);
}

INLINE struct workspace *take_workspace(void) {
  for (__u32 i = 0; i < WORKSPACES_PER_CPU; i++) {
    __u32 index = bpf_get_smp_processor_id() * WORKSPACES_PER_CPU + i;
    struct workspace *workspace = bpf_map_lookup_elem(&workspaces, &index);
    if (!workspace) break;
    __sync_fetch_and_add(&workspace->users, 1);
    if (*(volatile __u64 *)&workspace->users == 1) return workspace;
    __sync_fetch_and_add(&workspace->users, -1);
  }
  return 0;
}

// Global, so that it is verified once. The loader cuts it out where the kernel is too old for it.
__noinline int capture(__u32 pid, __u64 time, __u64 sp, struct extent *named) {
  __u32 first = 0;
  struct recipe *recipe = bpf_map_lookup_elem(&recipes, &pid);
  struct seen_hashes *seen = bpf_map_lookup_elem(&seen_hashes, &first);
  if (!recipe || !seen || !named) return 0;
  struct workspace *workspace = take_workspace();
  if (!workspace) return count_drop(DROP_CAPTURE), 0;
  struct capture_event *e = &workspace->capture;
  e->event = (struct event){EVENT_CAPTURE, pid, 0, time};
  e->machine.state = (struct machine_state){
      .thread_pointer = THREAD_POINTER(bpf_get_current_task_btf()), .stack_pointer = sp};
  struct run run = {&e->machine, recipe, seen->hashes};
  bpf_loop(RECIPE_STEPS, run_step, &run, 0);
  *named = e->machine.state.stack;
  __u64 wake, bytes = __builtin_offsetof(struct capture_event, machine.output) + 1 +
                      masked(e->machine.state.used - 1, RECIPE_OUTPUT_BYTES - 1);
  if (!has_room(bytes, ROOM_FOR_STACKS, &wake) || bpf_ringbuf_output(&ring, e, bytes, wake))
    count_drop(DROP_CAPTURE);
  __sync_fetch_and_add(&workspace->users, -1);
  return 0;
}

// A child runs its parent's code until it calls exec.
INLINE void inherit_recipe(__u32 *parent, __u32 *child) {
  struct recipe *recipe = bpf_map_lookup_elem(&recipes, parent);
  if (recipe) bpf_map_update_elem(&recipes, child, recipe, BPF_ANY);  // else Go does so
}
