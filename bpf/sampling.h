// The sampler's maths, in integers only, for the BPF programs and the inline hook alike.
// docs/accuracy.md derives it.
#pragma once

typedef unsigned long long sampling_u64;
#define SAMPLING_INLINE static inline __attribute__((always_inline, unused))

#define MAX_INTERVAL (1ULL << 30)  // keeps every product below within 64 bits
#define THINNING_BURST 10000       // samples that pass before any is thinned
#define THINNING_STEP 64           // each so many samples over the limit halve the chance again
#define MAX_THINNING_SHIFT 30

// No branches, so that the verifier has one path to follow. x is at least 1.
SAMPLING_INLINE sampling_u64 floor_log2(sampling_u64 x) {
  sampling_u64 log = 0;
#pragma unroll
  for (int bits = 32; bits; bits /= 2) {
    sampling_u64 high = x >> bits;
    __asm__("" : "+r"(high));
    sampling_u64 sign = -high;
    __asm__("" : "+r"(sign));
    sampling_u64 shift = (sign >> 63) * bits;
    log += shift, x >>= shift;
  }
  return log;
}

// Turns 32 random bits into ceil(Exp(interval)): the bytes until the next sample.
SAMPLING_INLINE sampling_u64 draw_countdown(unsigned random, sampling_u64 interval) {
  // The uniform variate is odd / 2^33, which is never 0 or 1.
  sampling_u64 odd = 2 * (sampling_u64)random + 1, whole = floor_log2(odd);
  sampling_u64 mantissa = (odd << (32 - whole)) >> 1, log = whole;  // in [1, 2), 31 fraction bits
#pragma unroll
  for (int bit = 0; bit < 24; bit++) {  // each squaring gives one more bit of the logarithm
    mantissa = mantissa * mantissa >> 31;
    sampling_u64 carry = mantissa >> 32;
    log = log << 1 | carry, mantissa >>= carry;
  }
  const sampling_u64 ln2 = 2977044472;  // 32 fraction bits
  sampling_u64 exponential = ((33ULL << 24) - log) * ln2 >> 32;
  return (exponential * interval >> 24) + 1;
}

// size / (1 - exp(-size/interval)) for size < interval, with 16 fraction bits.
SAMPLING_INLINE sampling_u64 fixed_weight(sampling_u64 size, sampling_u64 interval) {
  // The Bernoulli series of x / (1 - exp(-x)); for x < 1 the rest is below 1e-6.
  sampling_u64 x = (size << 30) / interval, x2 = x * x >> 30, x4 = x2 * x2 >> 30;
  sampling_u64 ratio = (1 << 30) + x / 2 + x2 / 12 - x4 / 720 + (x4 * x2 >> 30) / 30240;
  return ratio * interval >> 14;
}

// Returns by how many steps of `step` samples a rate limit is overdrawn. `paid_until` is the time
// up to which samples have used the rate, at `period` nanoseconds each, and the first `burst` are
// free. Read `paid_until` before the clock: a thread preempted between the two would otherwise take
// its pause for a flood.
SAMPLING_INLINE sampling_u64 count_overdraft(sampling_u64 paid_until, sampling_u64 now,
                                             sampling_u64 period, sampling_u64 burst,
                                             sampling_u64 step) {
  sampling_u64 limit = now + burst * period;
  return paid_until <= limit || !period ? 0 : 1 + (paid_until - limit) / (step * period);
}

// Spares large blocks as if the interval had grown, which keeps the variance low.
SAMPLING_INLINE sampling_u64 spare_large_block(sampling_u64 shift, sampling_u64 size,
                                               sampling_u64 interval) {
  sampling_u64 spared = floor_log2(size / interval | 1);
  shift = shift > spared ? shift - spared : 0;
  return shift < MAX_THINNING_SHIFT ? shift : MAX_THINNING_SHIFT;
}

// Thinning keeps a sample with probability 2^-shift. The shift depends only on the past, so
// multiplying the weight by 2^shift leaves no bias.
SAMPLING_INLINE sampling_u64 thinning_shift(sampling_u64 paid_until, sampling_u64 now,
                                            sampling_u64 period) {
  return count_overdraft(paid_until, now, period, THINNING_BURST, THINNING_STEP);
}

// The new `paid_until` once a sample is kept. A race between threads costs only rate accuracy.
SAMPLING_INLINE sampling_u64 thinning_charge(sampling_u64 paid_until, sampling_u64 now,
                                             sampling_u64 period) {
  return (paid_until > now ? paid_until : now) + period;
}

// While a process is thinned, each call site has a rate limit of its own too, and a site that is
// less overdrawn than the process is thinned only by that much. So a hot scratch buffer does not
// hide what other sites keep. Those extra samples come from a reserve, which has a limit in turn.
#define SITE_PERIODS 1024  // a site's rate, as a fraction of the process's
#define SITE_BURST 512
#define SITE_STEP 32
#define RESERVE_PERIODS 4
#define SITE_TAG_MASK 0xffffULL

struct thinning {
  sampling_u64 paid_until, reserve_paid_until;
};

// Identifies a call site without unwinding. The stack pointer's offset in its page tells the
// callers of a wrapper apart, and is the same in every thread.
SAMPLING_INLINE sampling_u64 hash_call_site(sampling_u64 return_address, sampling_u64 sp,
                                            sampling_u64 size) {
  sampling_u64 hash = return_address ^ sp << 52 ^ floor_log2(size | 1) << 46;
  hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15ULL;
  return (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9ULL >> 32;
}

// A site's slot holds its paid_until, with a tag from its hash in the low bits.
SAMPLING_INLINE sampling_u64 get_site_tag(sampling_u64 site) { return site >> 16 & SITE_TAG_MASK; }

SAMPLING_INLINE sampling_u64 get_site_shift(sampling_u64 slot, sampling_u64 site, sampling_u64 now,
                                            sampling_u64 period) {
  if ((slot & SITE_TAG_MASK) != get_site_tag(site)) return 0;
  return count_overdraft(slot, now, SITE_PERIODS * period, SITE_BURST, SITE_STEP);
}

// Returns the shift that the site and the reserve call for. It applies if it is below the
// process's.
SAMPLING_INLINE sampling_u64 get_spared_shift(struct thinning state, sampling_u64 site_shift,
                                              sampling_u64 now, sampling_u64 period) {
  sampling_u64 shift = thinning_shift(state.reserve_paid_until, now, RESERVE_PERIODS * period);
  return shift > site_shift ? shift : site_shift;
}

// Returns the shift for a sample of `site`, whose slot has the value `slot`.
SAMPLING_INLINE sampling_u64 choose_thinning_shift(struct thinning state, sampling_u64 slot,
                                                   sampling_u64 site, sampling_u64 now,
                                                   sampling_u64 period) {
  sampling_u64 shift = thinning_shift(state.paid_until, now, period);
  if (!shift) return 0;
  sampling_u64 spared =
      get_spared_shift(state, get_site_shift(slot, site, now, period), now, period);
  return spared < shift ? spared : shift;
}

// Charges a sample that was kept. A slot goes to another site only once its debt is paid.
SAMPLING_INLINE void charge_thinning(volatile struct thinning *state, volatile sampling_u64 *slot,
                                     sampling_u64 site, sampling_u64 now, sampling_u64 period) {
  struct thinning old = {state->paid_until, state->reserve_paid_until};
  sampling_u64 old_slot = *slot, shift = thinning_shift(old.paid_until, now, period);
  sampling_u64 site_shift = get_site_shift(old_slot, site, now, period);
  if (get_spared_shift(old, site_shift, now, period) < shift) {
    state->reserve_paid_until =
        thinning_charge(old.reserve_paid_until, now, RESERVE_PERIODS * period);
  } else {
    state->paid_until = thinning_charge(old.paid_until, now, period);
  }
  // Sites are charged from just before thinning starts, so that the hot one gets no extra samples.
  sampling_u64 is_near_limit =
      count_overdraft(old.paid_until, now, period, THINNING_BURST - 2 * SITE_BURST, 1);
  if (is_near_limit && site_shift <= shift &&
      ((old_slot & SITE_TAG_MASK) == get_site_tag(site) || old_slot < now)) {
    sampling_u64 paid_until = thinning_charge(old_slot, now, SITE_PERIODS * period);
    *slot = (paid_until & ~SITE_TAG_MASK) | get_site_tag(site);
  }
}
