// The set of sampled live blocks. A filter stands before it, so that most frees need no look-up.
#pragma once
#include "maps.h"

// loader/live.go has the same.
INLINE __u32 *filter_count(__u64 address) {
  __u32 only = 0;
  struct live_filter *filter = bpf_map_lookup_elem(&live_filter, &only);
  return filter ? &filter->count[address * 0x9e3779b97f4a7c15 >> (64 - FILTER_BITS)] : 0;
}

INLINE bool may_be_live(__u64 address) {
  __u32 *count = filter_count(address);
  return count && *count;
}

INLINE void add_to_filter(__u64 address, int change) {
  __u32 *count = filter_count(address);
  if (count) __sync_fetch_and_add(count, change);
}

// Returns an error number, or 0.
INLINE int add_live(const struct block_key *key, const __u64 *stamp) {
  add_to_filter(key->address, 1);
  int error = bpf_map_update_elem(&live, key, stamp, BPF_NOEXIST);
  if (error) add_to_filter(key->address, -1);
  return error;
}

// Returns whether the block was there.
INLINE bool remove_live(const struct block_key *key) {
  if (bpf_map_delete_elem(&live, key)) return false;
  add_to_filter(key->address, -1);
  return true;
}
