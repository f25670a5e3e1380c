// What the C and the assembly must agree on.
#pragma once

#define HOOK_ENTRY 0
#define HOOK_NEXT 8
#define HOOK_NOTHROW 16

#define ENTRY_HOOK 160
#define ENTRY_BYTES 168  // without the return address

#define THREAD_KEY 0
#define THREAD_CREDIT 8
#define THREAD_INTERVAL 24
#define THREAD_MARK 40
#define THREAD_SIZE_BITS 6
#define THREAD_SLOT_BITS 12
#define THREAD_HASH 0x61c88647   // 2^32 over the square of the golden ratio
#define HASH 0x9e3779b97f4a7c15  // 2^64 over the golden ratio

// The low bits of a call's mark: see calls.h. With neither of the first two, its
// inner calls are never samples.
#define MARK_NOTHROW 1  // it calls the nothrow variant of a function that throws
#define MARK_WATCHED 2  // it is a sample, unless an inner call gives the same block
#define MARK_WHOLE 4    // its frame is a whole struct call
#define MARK_FLAGS 7L

// A block's filter index is address >> GRANULE_BITS, cut to FILTER_BITS. Neighbours stay
// neighbours, so the filter takes 1/512 of the cache that the heap does.
#define FILTER_BITS 19
#define FILTER_GRANULE_BITS 9

#define NAME_ENTRIES 2048
#define NAME_ENTRY_BYTES 24

// The exact table has levels of 2^12, 2^15, 2^18 and 2^21 slots.
#define BLOCK_LEVELS 4
#define BUILT_IN_LEVELS 2
#define BUILT_IN_SLOTS 0x9000
#define THINNING_SITE_SLOTS 512
