// The online softmax of a thread's two rows over one segment, in base 2.
//
// Every decision is a row's own, and a tile that a row can't see multiplies its sums by exactly 1 and adds exactly 0.
// That is why a row's bits don't depend on the rows that it is computed with.
#pragma once

#include "device/ptx/approximate.cuh"
#include "device/ptx/convert.cuh"
#include "ops/attention/common/config.h"
#include "ops/attention/common/rows.cuh"

namespace samebits::ops::attention {

/// A tile's *weights* (P, the unnormalized probabilities), rounded and laid out as the left operand of P·V.
template <DType Type>
struct Weights {
  static constexpr int steps = key_tile * size_of(Type) / core::mma_step_bytes;
  u32 words[steps][4];

  SB_INLINE void set(const Scores& exact) {
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      if constexpr (is_fp8(Type)) {
        // transpose.cuh orders V's keys to match.
        const int j = i / 2 * 8 + i % 2 * 2;
        words[i / 4][i % 4] = ptx::pack_quad<Type>(exact[j], exact[j + 1], exact[j + 4], exact[j + 5]);
      } else {
        const int j = 2 * i;
        words[i / 4][i % 4] = ptx::pack_pair<Type>(exact[j], exact[j + 1]);
      }
    }
  }
};

/// A key's weight is 2^(score · scale − reference).
template <DType Type>
class Softmax {
 public:
  float reference[2] = {negative_infinity(), negative_infinity()};
  float sum[2] = {};      // this lane's share of the weights, before they are rounded
  float rescale[2] = {};  // what the last `raise` multiplies earlier sums by

  /// `scale` is positive.
  SB_INLINE explicit Softmax(float scale) : scale_(scale) {}

  /// The next `raise` then gives a `rescale` of 0, which forgets every sum.
  SB_INLINE void start_segment() { reference[0] = reference[1] = negative_infinity(); }

  SB_INLINE void raise(const Scores& scores) {
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < key_tile / 2; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
    float tile_max[2] = {fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3])};
    quad_reduce(tile_max, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = raised_reference<Type>(reference[half], tile_max[half], scale_);
      rescale[half] = ptx::exp2(reference[half] - raised);
      reference[half] = raised;
    }
  }

  /// Follows `raise`.
  SB_INLINE void weigh(const Scores& scores, Weights<Type>& weights) {
    float tile_sum[2];
    exponentiate(scores, weights, tile_sum);
    sum[0] = __fmaf_rn(sum[0], rescale[0], tile_sum[0]);
    sum[1] = __fmaf_rn(sum[1], rescale[1], tile_sum[1]);
  }

  /// Conditional rescaling: does the work of `raise` and `weigh` without looking for the maximum, if that would move no
  /// reference in this warp. A weight that called for a raise would show in its lane's sum. Where it returns false,
  /// only `weights` has changed.
  SB_INLINE bool weigh_without_raise(const Scores& scores, Weights<Type>& weights) {
    constexpr float limit = 1 << (static_cast<int>(lazy_headroom_log2) - 1);
    float tile_sum[2];
    exponentiate(scores, weights, tile_sum);
    if (!__all_sync(core::all_lanes, tile_sum[0] < limit && tile_sum[1] < limit)) return false;
    sum[0] += tile_sum[0];
    sum[1] += tile_sum[1];
    return true;
  }

 private:
  SB_INLINE void exponentiate(const Scores& scores, Weights<Type>& weights, float (&tile_sum)[2]) const {
    Scores exact;
#pragma unroll
    for (int i = 0; i < key_tile / 2; ++i) {
      exact[i] = ptx::exp2(__fmaf_rn(scores[i], scale_, -reference[half_of(i)]));
      tile_sum[half_of(i)] = i == 0 || i == 2 ? exact[i] : tile_sum[half_of(i)] + exact[i];
    }
    weights.set(exact);
  }

  float scale_;
};

}  // namespace samebits::ops::attention
