// The running softmax of a thread's two rows, in base 2. Every decision is a row's own, and a tile or a segment that a
// row can't see multiplies its sums by exactly 1 and adds exactly 0. That is why a row's bits don't depend on the rows
// that it is computed with.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/approximate.cuh"
#include "device/ptx/convert.cuh"
#include "device/ptx/shared.cuh"
#include "ops/attention/config.h"
#include "ops/attention/mask.cuh"

namespace samebits::ops::attention {

inline constexpr float log2_e = 1.4426950408889634F;
inline constexpr float ln_2 = 0.6931471805599453F;

/// What goes with a row's sum of weighted values. Every weight in it is 2^(logit − max).
struct RowTotals {
  float max = no_maximum;
  float exact = 0;    // Σ weights. In FP8 it serves the LSE alone.
  float rounded = 0;  // FP8 only: Σ weights as the tensor core saw them, so that rounding them all one way cancels
};

/// Four lanes share a row.
SB_INLINE float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(core::all_lanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(core::all_lanes, value, 2));
}

SB_INLINE float row_sum(float value) {
  value += __shfl_xor_sync(core::all_lanes, value, 1);
  return value + __shfl_xor_sync(core::all_lanes, value, 2);
}

/// Raises each row's maximum to cover a tile, and gives the factor that earlier sums must shrink by.
template <Config C>
SB_INLINE void raise_max(const Scores& scores, float scale, float (&max)[2], float (&shrink)[2]) {
  float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int i = 4; i < key_tile / 2; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float tile_max = row_max(fmaxf(highest[2 * half], highest[2 * half + 1]));
    const float raised = fmaxf(max[half], __fmaf_rn(tile_max, scale, C.fp8() ? -fp8_probability_log2 : 0.0F));
    shrink[half] = ptx::exp2(max[half] - raised);
    max[half] = raised;
  }
}

/// Turns scores into weights, and adds them to this lane's share of each row's sum.
SB_INLINE void exponentiate(Scores& scores, float scale, const float (&max)[2], const float (&shrink)[2],
                            float (&sum)[2]) {
  sum[0] *= shrink[0];
  sum[1] *= shrink[1];
#pragma unroll
  for (int i = 0; i < key_tile / 2; ++i) {
    scores[i] = ptx::exp2(__fmaf_rn(scores[i], scale, -max[half_of(i)]));
    sum[half_of(i)] += scores[i];
  }
}

/// A tile's weights, rounded and laid out as the left operand of the product with V.
template <DType Type>
struct Probabilities {
  static constexpr int steps = key_tile * size_of(Type) / core::mma_step_bytes;
  u32 words[steps][4];

  SB_INLINE void set(const Scores& weights) {
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      if constexpr (is_fp8(Type)) {
        // transpose.cuh orders V's keys to match.
        const float* w = weights + i / 2 * 8 + i % 2 * 2;
        words[i / 4][i % 4] = ptx::pack_quad<Type>(w[0], w[1], w[4], w[5]);
      } else {
        words[i / 4][i % 4] = ptx::pack_pair<Type>(weights[2 * i], weights[2 * i + 1]);
      }
    }
  }
};

/// The sum over a row's finished segments. It is touched once a segment, so its values live in shared memory, where
/// each thread reads only what it wrote.
template <int HeadDim>
class Fold {
 public:
  using Values = float[HeadDim / 2];

  SB_INLINE explicit Fold(u32 warp_memory) : address_(warp_memory + core::lane_index() * 16) {}

  /// Adds the finished segments to the one in `values` and `totals`.
  SB_INLINE void add_to(Values& values, RowTotals (&totals)[2]) const {
    if (empty_) return;
    float old_factor[2];
    float new_factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotals& old = totals_[half];
      const RowTotals& added = totals[half];
      const float max = fmaxf(old.max, added.max);
      old_factor[half] = ptx::exp2(old.max - max);
      new_factor[half] = ptx::exp2(added.max - max);
      totals[half] = {max, __fmaf_rn(old.exact, old_factor[half], added.exact * new_factor[half]),
                      __fmaf_rn(old.rounded, old_factor[half], added.rounded * new_factor[half])};
    }
#pragma unroll
    for (int i = 0; i < HeadDim / 2; i += 4) {
      float old[4];
      ptx::load_f32x4(address_ + i * 128, old);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        values[i + j] = __fmaf_rn(old[j], old_factor[half_of(j)], values[i + j] * new_factor[half_of(j)]);
      }
    }
  }

  /// Takes a finished segment, and clears `values` for the next.
  SB_INLINE void take(Values& values, RowTotals (&totals)[2]) {
    add_to(values, totals);
#pragma unroll
    for (int i = 0; i < HeadDim / 2; i += 4) ptx::store_f32x4(address_ + i * 128, values + i);
#pragma unroll
    for (float& value : values) value = 0;
    totals_[0] = totals[0];
    totals_[1] = totals[1];
    empty_ = false;
  }

 private:
  u32 address_;
  RowTotals totals_[2];
  bool empty_ = true;
};

}  // namespace samebits::ops::attention
