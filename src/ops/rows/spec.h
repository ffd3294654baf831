// The arithmetic of the row operators, for both back ends.
//
// A row's sum is a balanced binary tree: elements 0 and 1 are added, 2 and 3, and so on, and then those sums in the
// same way. What lies past the row's end is +0. All else that crosses a row is a maximum or a sum of integers, and so
// has no order.
#pragma once

#include "common/elementary.h"
#include "ops/rows/common/config.h"

namespace samebits::ops::rows {

SB_EITHER_SIDE float infinity() { return float_of(elementary::infinity_bits); }
SB_EITHER_SIDE float not_a_number() { return float_of(elementary::nan_bits); }

SB_EITHER_SIDE float inverse_rms(float sum_of_squares, int length, float eps) {
  const float mean = sum_of_squares / static_cast<float>(length) + eps;
#ifdef __CUDA_ARCH__
  return __frcp_rn(__fsqrt_rn(mean));
#else
  return 1 / __builtin_sqrtf(mean);
#endif
}

SB_EITHER_SIDE float gated(float value, float gate) { return value * activation_steps::silu(gate, 1); }

/// An element's *weight* is exp((x − maximum) / temperature). To need only one pass, a softmax weighs each span of this
/// many elements against the span's own maximum, and rescales the spans' sums afterwards.
inline constexpr int softmax_span = 1024;

/// A span's or a row's largest element or NaN, and the sum of its weights against that.
struct alignas(8) Weights {
  float largest;
  float sum;
};

/// One row's softmax, before its sum is known.
class Softmax {
 public:
  /// A temperature out of range turns every result into NaN.
  SB_EITHER_SIDE explicit Softmax(float temperature) {
    const bool in_range = temperature >= 0 && temperature < infinity();
    const float held = in_range ? clamped(temperature, 0x1p-100F, 0x1p100F) : not_a_number();
    inverse_ = 1 / held;
    rate_ = inverse_ * 1.442695F;
    floor_ = held * -88.03F;
  }

  /// Adding 0 makes it immaterial which zero the maximum was.
  [[nodiscard]] SB_EITHER_SIDE Softmax of_row(float largest) const {
    Softmax softmax = *this;
    softmax.largest_ = largest + 0.0F;
    return softmax;
  }

  /// A span of nothing but −∞ has no weight, where such a row has NaN.
  [[nodiscard]] SB_EITHER_SIDE Softmax of_span(float largest) const {
    return of_row(elementary::at_least(largest, -0x1.FFFFFEp127F));
  }

  /// A span's term in its row's sum. It is `span.sum` itself if the span has the row's largest.
  [[nodiscard]] SB_EITHER_SIDE float share_of(const Weights& span) const { return span.sum * weight(span.largest); }

  [[nodiscard]] SB_EITHER_SIDE bool is_defined() const {
    return elementary::magnitude(largest_) < infinity() && inverse_ > 0;
  }

  [[nodiscard]] SB_EITHER_SIDE float inverse_temperature() const { return inverse_; }

  /// The log2 of the weight.
  [[nodiscard]] SB_EITHER_SIDE float exponent(float x) const { return (x - largest_) * rate_; }

  /// From 0 to 1, and exactly 1 for the largest.
  [[nodiscard]] SB_EITHER_SIDE float weight(float x) const {
    using namespace activation_steps;
    const float gap = at_least(x - largest_, floor_);
    const float shifted = fused(gap, rate_, exponent_shifter);
    return two_to_the_sum(shifted, fused(gap, rate_, exponent_shifter - shifted));
  }

  /// 2^23, plus how many steps the weight of `x` is below 1, to the nearest. The steps in an octave are a power of 2.
  [[nodiscard]] SB_EITHER_SIDE float steps_below(float x, float in_octave) const {
    return elementary::fused(x - largest_, rate_ * -in_octave, 0x1p23F);
  }

  /// Whether the weight of `x`, and of all above it, is far from underflow.
  [[nodiscard]] SB_EITHER_SIDE bool is_near(float x) const { return exponent(x) > -120; }

  /// The bits of `weight` for such an `x`, in two instructions fewer: no floor, and the power of 2 goes straight into
  /// the exponent. The shifter has to be odd to round ties alike, so it adds 1, and the polynomial is halved.
  [[nodiscard]] SB_EITHER_SIDE float near_weight(float x) const {
    using namespace activation_steps;
    constexpr float shifter = exponent_shifter - 126;
    const float gap = x - largest_;
    const float shifted = fused(gap, rate_, shifter);
    const float half = polynomial(fused(gap, rate_, shifter - shifted), 1.0F / 2, 0.693147F / 2, 0.24022242F / 2,
                                  0.055507336F / 2, 0.009671517F / 2, 0.0013264739F / 2);
    return float_of(bits_of(half) + (bits_of(shifted) << 23));
  }

  [[nodiscard]] SB_EITHER_SIDE float log_probability(float x, float log_of_sum) const {
    return elementary::fused(x - largest_, inverse_, -log_of_sum);
  }

 private:
  float largest_ = 0;
  float inverse_;
  float rate_;
  float floor_;  // the gap whose weight would be 2^−127, and so is 0
};

/// A *key* is an integer that orders values as `top_k` does.
SB_EITHER_SIDE u32 key_of(float x) {
#ifdef __CUDA_ARCH__
  const u32 bits = bits_of(__fadd_rn(x, 0));  // the GPU has one NaN
#else
  const u32 bits = x != x ? elementary::nan_bits : bits_of(x + 0.0F);
#endif
  return bits ^ (static_cast<u32>(static_cast<int>(bits) >> 31) | 0x80000000);
}

SB_EITHER_SIDE float value_of_key(u32 key) { return float_of(static_cast<int>(key) < 0 ? key ^ 0x80000000 : ~key); }

/// A *rank* orders a row's elements with no ties: of two with one key, the lower index ranks higher.
constexpr u64 rank_of(u32 key, int index) { return u64{key} << 32 | ~static_cast<u32>(index); }
constexpr u32 key_in(u64 rank) { return static_cast<u32>(rank >> 32); }
constexpr int index_in(u64 rank) { return static_cast<int>(~static_cast<u32>(rank)); }

/// A *mass* is a weight in fixed point, so that sums are exact in any order.
constexpr u64 mass_of(float weight) { return static_cast<u64>(weight * 0x1p40F); }

SB_EITHER_SIDE u64 high_product(u64 a, u64 b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<u64>(static_cast<unsigned __int128>(a) * b >> 64);
#endif
}

/// The first two words of Philox4x32-10, whose key is `seed` and whose counter is `position`.
constexpr u64 random_bits(u64 seed, u64 position) {
  u32 key[2] = {static_cast<u32>(seed), static_cast<u32>(seed >> 32)};
  u32 words[4] = {static_cast<u32>(position), static_cast<u32>(position >> 32), 0, 0};
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64{0xD2511F53} * words[0];
    const u64 second = u64{0xCD9E8D57} * words[2];
    words[0] = static_cast<u32>(second >> 32) ^ words[1] ^ key[0];
    words[1] = static_cast<u32>(second);
    words[2] = static_cast<u32>(first >> 32) ^ words[3] ^ key[1];
    words[3] = static_cast<u32>(first);
    key[0] += 0x9E3779B9;
    key[1] += 0xBB67AE85;
  }
  return u64{words[1]} << 32 | words[0];
}

/// One row's options in `sample`. Lay masses end to end, and a *point* is a unit of their total, counted from 0.
struct Draw {
  float temperature;
  float top_p;
  float min_p;
  int top_k;  // the row's length, if all are kept
  u64 random;

  Draw() = default;
  SB_EITHER_SIDE Draw(const SampleParams& params, const Row& row)
      : temperature(value_of(params.temperature, row)),
        top_p(value_of(params.top_p, row)),
        min_p(value_of(params.min_p, row)),
        top_k(params.batch.length),
        random(random_bits(value_of(params.seed, row), value_of(params.position, row))) {
    if (const i64 k = value_of(params.top_k, row); k > 0 && k < top_k) top_k = static_cast<int>(k);
  }

  [[nodiscard]] SB_EITHER_SIDE bool is_in_range() const { return top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1; }

  /// The last point that a `top_p` below 1 needs, by rank: ⌈top_p · total⌉ − 1, and at least 0.
  [[nodiscard]] SB_EITHER_SIDE u64 last_point(u64 total) const {
    const auto share = static_cast<u64>(top_p * 0x1p64F);
    const u64 whole = high_product(share, total);
    return whole > 0 && share * total == 0 ? whole - 1 : whole;
  }

  [[nodiscard]] SB_EITHER_SIDE u64 mass_after_min_p(float weight) const {
    return mass_of(weight >= min_p ? weight : 0);
  }

  /// The point that is drawn, by index.
  [[nodiscard]] SB_EITHER_SIDE u64 point(u64 total) const { return high_product(random, total); }
};

}  // namespace samebits::ops::rows
