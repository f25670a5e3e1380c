// The uprobe programs: find out which process and site a hit is for, count it, and act.
#include "unmapping.h"
#include "usdt.h"

char program_license[] SEC("license") = "Dual MIT/GPL";

enum { TRAPS_PER_SPEND = 64 };
enum { SESSION_ARM_RETURN, SESSION_SKIP_RETURN };

// An unsampled call costs little but its helpers, above all where returns are hardened.
// The kernel inlines look-ups in arrays, and the CPU's number.
INLINE bool identify(__u64 *regs, struct hit *hit) {
  __u64 cookie = bpf_get_attach_cookie(regs);
  __u32 site_index = cookie, slot = cookie >> 32;
  __u32 cell = bpf_get_smp_processor_id() * slot_count + slot;
  hit->regs = regs;
  hit->site_index = site_index;
  hit->process = bpf_map_lookup_elem(&processes, &slot);
  hit->site = bpf_map_lookup_elem(&sites, &site_index);
  hit->cpu = bpf_map_lookup_elem(&traps, &cell);
  if (hit->process && hit->site && hit->cpu) return true;
  if (!is_tail_call_unreachable) bpf_tail_call(regs, &no_programs, 0);
  return false;
}

INLINE void count_trap(const struct hit *hit, enum trap trap) {
  __u64 kind = trap;
  barrier_var(kind);
  if (kind >= TRAP_KINDS) return;
  __sync_fetch_and_add(&hit->cpu->count[kind], 1);  // atomic only against preemption
  if (hit->cpu->count[kind] % TRAPS_PER_SPEND == 0)
    spend(hit->process, (__u64)TRAPS_PER_SPEND * hit->process->trap_cost[kind]);
}

// This needs no bpf_session_is_return, whose signature differs between kernels.
INLINE bool is_entry(const struct hit *hit) {
  __u64 pc = hit->regs[REG_PC], *known = &hit->process->entries[hit->site_index % ENTRY_BUCKETS];
  if (pc == *known) return true;
  if (pc != bpf_get_func_ip(hit->regs)) return false;
  *known = pc;
  return true;
}

// For uprobe sessions, where one program sees both ends of a call and only a call that it asks for
// pays for the return.
SEC("uprobe")
int on_session(__u64 *regs) {
  struct hit hit;
  if (!identify(regs, &hit)) return SESSION_SKIP_RETURN;
  if (is_entry(&hit)) {
    count_trap(&hit, hit.site->trap);
    if (hit.process->stopped || count_down(&hit)) return SESSION_SKIP_RETURN;
    __u64 answer = enter_call(&hit) ? SESSION_ARM_RETURN : SESSION_SKIP_RETURN;
    barrier_var(answer);
    return answer & 1;  // the verifier does not know that a bool is 0 or 1
  }
  count_trap(&hit, TRAP_RETURN);
  if (hit.process->stopped) return 0;
  struct sample_event sample = {.at_return = true};
  if (!finish_call(&hit, regs[REG_SP] - RETURN_POPS, &sample)) return 0;
  HIDE_FROM_VERIFIER(&sample);
  send_sample(regs, hit.process, &sample);
  return 0;
}

// For every other probe.
SEC("uprobe")
int on_probe(__u64 *regs) {
  struct hit hit;
  if (!identify(regs, &hit)) return 0;
  // A perf-event return probe ignores its PID filter, and so fires for other processes' calls.
  if (hit.site->action == ACTION_RETURN && !is_own_thread(hit.process)) return 0;
  count_trap(&hit, hit.site->trap);
  if (hit.process->stopped) return 0;
  if (hit.site->action == ACTION_FREE)
    return free_block(&hit, argument(regs, hit.site->pointer_arg)), 0;
  struct sample_event sample = {};
  bool sampled = false;
  switch (hit.site->action) {
    case ACTION_ALLOC:
    case ACTION_REALLOC:
      enter_call(&hit);
      break;
    case ACTION_RETURN:
    case ACTION_EXIT:
      sample.at_return = hit.site->action == ACTION_RETURN;
      sampled = finish_call(&hit, regs[REG_SP] - sample.at_return * RETURN_POPS, &sample);
      break;
    case ACTION_USDT_ALLOC:
      sampled = usdt_alloc(&hit, &sample);
      break;
    case ACTION_USDT_FREE:
      free_block(&hit, read_operand(&hit, 0));
      break;
    case ACTION_USDT_REALLOC_BEGIN:
      usdt_realloc_begin(&hit);
      break;
    case ACTION_USDT_REALLOC_END:
      sampled = usdt_realloc_end(&hit, &sample);
      break;
    default:
      break;
  }
  if (!sampled) return 0;
  HIDE_FROM_VERIFIER(&sample);
  send_sample(regs, hit.process, &sample);
  return 0;
}

// Puts the types that no map mentions into BTF, for bpf2go.
const union {
  enum limits limits;
  enum filter filter;
  enum drop drop;
  struct capture_event capture;
  struct free_event free;
  struct page_event pages;
  struct pool_event pool;
  struct process_event process;
  struct sample_event sample;
  struct stack_copy stack;
} *exported_types __attribute__((unused));
