// Reports the forks, execs and exits of followed processes, in order with their samples.
#pragma once
#include "counters.h"
#include "sample.h"

// The task's ID as allocprof's PID namespace numbers it, or 0 if it is not visible there.
INLINE __u32 visible_id(struct task_struct *task) {
  struct pid *pid = BPF_CORE_READ(task, thread_pid);
  __u64 deepest = BPF_CORE_READ(pid, level);
  char *numbers = (char *)pid + bpf_core_field_offset(struct pid, numbers);
#pragma nounroll
  for (__u64 level = 0; level <= MAX_PID_NS_LEVEL; level++) {
    // Or the compiler merges the two bounds into one that older verifiers cannot see an end to.
    barrier_var(deepest);
    if (level > deepest) break;
    struct upid *number = (void *)(numbers + level * bpf_core_type_size(struct upid));
    if (BPF_CORE_READ(number, ns, ns.inum) == pid_namespace) return BPF_CORE_READ(number, nr);
  }
  return 0;
}

INLINE __u32 visible_pid(struct task_struct *task) {
  return visible_id(BPF_CORE_READ(task, group_leader));
}

// A child's pages are sampled from its first fault, unless its parent's were left out.
INLINE void inherit_pages(struct task_struct *child, struct process_event *e,
                          bool parent_is_known) {
  if (!stratum_shift || (parent_is_known && !bpf_map_lookup_elem(&paged, &e->parent))) return;
  read_usage(BPF_CORE_READ(child, mm), &e->usage);
  struct paged process = {
      .brk = BPF_CORE_READ(child, mm, brk), .usage = e->usage, .borrowed = e->shares_memory};
  e->paged = !bpf_map_update_elem(&paged, &e->event.pid, &process, BPF_ANY);
  if (!e->paged) count_drop(DROP_PAGE);
}

// Before Linux 6.16 the memory is gone by now, and the OOM reaper may have emptied it on any.
INLINE void end_pages(struct task_struct *task, struct process_event *e) {
  struct paged *process = bpf_map_lookup_elem(&paged, &e->event.pid);
  if (!process) return;
  struct mm_struct *mm = BPF_CORE_READ(task, mm);
  e->paged = true;
  e->usage = process->usage;
  if (mm && !e->oom_killed) read_usage(mm, &e->usage);
  bpf_map_delete_elem(&paged, &e->event.pid);
}

// On a whole host, most processes come and go without ever having probes. Their events can wait
// until the reader next looks.
INLINE bool is_urgent(const struct followed *entry) {
  return !follow_all || (entry && entry->slot >= 0);
}

INLINE void send_process_event(struct process_event *e, bool urgent) {
  e->event.time = bpf_ktime_get_ns();
  if (bpf_ringbuf_output(&ring, e, sizeof *e, urgent ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP))
    count_drop(DROP_PROCESS_EVENT);
}

SEC("raw_tp/sched_process_fork")
int on_fork(__u64 *args) {
  struct task_struct *child = (void *)args[1];
  if (BPF_CORE_READ(child, pid) != BPF_CORE_READ(child, tgid) || !BPF_CORE_READ(child, mm))
    return 0;
  __u32 parent = visible_pid((void *)args[0]);
  struct followed *parents_entry = bpf_map_lookup_elem(&followed, &parent);
  if (!follow_all && !parents_entry) return 0;
  __u32 pid = visible_id(child);
  if (!pid) return 0;
  // Followed from here, or its own children could slip by before Go has heard of it.
  struct followed entry = {.slot = -1, .anchor = pid};
  struct process_event e = {.event = {EVENT_FORK, pid}, .parent = parent};
  e.shares_memory = BPF_CORE_READ(child, mm) == BPF_CORE_READ((struct task_struct *)args[0], mm);
  if (bpf_map_update_elem(&followed, &pid, &entry, BPF_ANY))
    return count_drop(DROP_PROCESS_EVENT), 0;
  inherit_pages(child, &e, parents_entry);
  inherit_recipe(&parent, &pid);
  send_process_event(&e, is_urgent(parents_entry));
  return 0;
}

SEC("raw_tp/sched_process_exec")
int on_exec(__u64 *args) {
  __u32 pid = visible_pid((void *)args[0]);
  struct followed *entry = bpf_map_lookup_elem(&followed, &pid);
  if (!entry) return 0;
  entry->anchor = pid;
  bpf_map_delete_elem(&recipes, &pid);
  struct paged *pages = bpf_map_lookup_elem(&paged, &pid);
  if (pages) *pages = (struct paged){.paid_until = pages->paid_until};
  struct process *process = bpf_map_lookup_elem(&processes, &entry->slot);
  if (process) {
    __sync_fetch_and_add(&process->owner, 1);
    __builtin_memset(process->calls, 0, sizeof process->calls);
    __builtin_memset(process->entries, 0, sizeof process->entries);
    process->moving_blocks = process->tls_bytes = 0;
  }
  struct process_event e = {.event = {EVENT_EXEC, pid}, .had_slot = process};
  send_process_event(&e, is_urgent(entry));
  return 0;
}

SEC("raw_tp/sched_process_exit")
int on_exit(__u64 *args) {
  struct task_struct *task = (void *)args[0];
  __u32 pid = visible_pid(task);
  struct followed *entry = bpf_map_lookup_elem(&followed, &pid);
  if (!entry) return 0;
  struct signal_struct *signal = BPF_CORE_READ(task, signal);
  bool group_exit = BPF_CORE_READ(signal, flags) & SIGNAL_GROUP_EXIT;
  bool urgent = is_urgent(entry);
  struct process_event e = {.event = {EVENT_ANCHOR_EXIT, pid}};
  if (BPF_CORE_READ(signal, live.counter)) {
    if (!group_exit && visible_id(task) == entry->anchor) send_process_event(&e, urgent);
    return 0;
  }
  // Two threads may both find that none is left; one of them wins the entry.
  if (bpf_map_delete_elem(&followed, &pid)) return 0;
  e.event.kind = EVENT_EXIT;
  e.wait_status =
      group_exit ? BPF_CORE_READ(signal, group_exit_code) : BPF_CORE_READ(task, exit_code);
  e.oom_killed = BPF_CORE_READ(signal, oom_mm) != 0;
  end_pages(task, &e);
  bpf_map_delete_elem(&recipes, &pid);
  send_process_event(&e, urgent);
  return 0;
}
