// A row's arithmetic after its tiles: folding segments, and the step from sums to results. A block that has all of a
// row and `attention_combine` both use this, and so split-KV changes no bit.
#pragma once

#include "device/core/store.cuh"
#include "device/ptx/approximate.cuh"
#include "ops/attention/common/config.h"
#include "ops/attention/common/rows.cuh"

namespace samebits::ops::attention {

/// What goes with a row's sums of weighted values.
struct RowTotals {
  float reference = no_maximum;
  float exact = 0;    // Σ weights. In FP8 it serves the LSE alone.
  float rounded = 0;  // FP8 only: Σ weights as the tensor core saw them, so that rounding them all one way cancels
};

/// Gathers a thread's two rows' totals. `lane_sums` are this lane's shares of the exact sums, which may be unwanted.
template <bool WithExact>
SB_INLINE void row_totals(const float (&reference)[2], const float (&lane_sums)[2], const float (&rounded)[2],
                          RowTotals (&totals)[2]) {
  float exact[2] = {};
  if constexpr (WithExact) {
    exact[0] = lane_sums[0];
    exact[1] = lane_sums[1];
    quad_reduce(exact, [](float a, float b) { return a + b; });
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) totals[half] = {reference[half], exact[half], rounded[half]};
}

/// Folds one more segment into the later ones. A segment that the row can't see changes nothing in it.
struct Merge {
  float old_factor;
  float added_factor;

  /// The new reference is the higher of the two.
  static SB_INLINE Merge of(float old_reference, float added_reference) {
    const float reference = fmaxf(old_reference, added_reference);
    return {ptx::exp2(old_reference - reference), ptx::exp2(added_reference - reference)};
  }

  SB_INLINE float operator()(float old, float added) const { return __fmaf_rn(old, old_factor, added * added_factor); }
};

/// Turns a whole row's sums into its results.
template <bool Fp8>
class Finish {
 public:
  Finish() = default;
  SB_INLINE Finish(const Results& results, const RowTotals& row, bool real, int head, int kv_head) {
    const float weights = Fp8 ? row.rounded : row.exact;
    const float sink = results.sinks ? core::read_float(results.sinks, head) : negative_infinity();
    const float max = fmaxf(row.reference, sink * log2_e);
    const bool lost = is_beyond_precision(row.reference);
    const float rescale = lost ? __uint_as_float(0x7fffffff) : ptx::exp2(row.reference - max);
    const float sink_weight = ptx::exp2(sink * log2_e - max);
    blank = (weights == 0.0F && !lost) || !real;
    lse = blank ? sink : (max + ptx::log2(__fmaf_rn(row.exact, rescale, sink_weight))) * ln_2;
    factor_ = rescale * ptx::reciprocal(__fmaf_rn(weights, rescale, sink_weight)) * results.v_scale.f32_or(kv_head, 1);
  }

  /// The output before `out_scale`, unless the row is blank. Adding +0 gives every zero one sign, whatever number of
  /// unseen tiles it went through.
  SB_INLINE float operator()(float sum) const { return __fmaf_rn(sum, factor_, 0.0F); }

  bool blank = true;  // the output is 0
  float lse = 0;

 private:
  float factor_ = 0;
};

/// Takes a warp's outputs into `amax`, and then applies `out_scale`.
template <int Count>
SB_INLINE void measure_and_scale(const Results& results, float (&values)[Count]) {
  if (results.amax != nullptr) {
    // Magnitudes order as their bits do, NaN highest, so an integer maximum serves, in any order.
    u32 highest = 0;
#pragma unroll
    for (const float value : values) highest = greater(highest, __float_as_uint(value) & 0x7fffffff);
    highest = __reduce_max_sync(core::all_lanes, highest);
    if (core::lane_index() == 0) atomicMax(reinterpret_cast<u32*>(results.amax), highest);
  }
  const float scale = results.out_scale_on_device != nullptr ? *results.out_scale_on_device : results.out_scale;
  if (scale != 1.0F) {
#pragma unroll
    for (float& value : values) value *= scale;
  }
}

constexpr i64 offset_of(const View4& view, int batch, int token, int head) {
  return batch * view.stride[0] + token * view.stride[1] + head * view.stride[2];
}

}  // namespace samebits::ops::attention
