// A query row's arithmetic outside the tensor core, which the kernels and the CPU back end share: its reference,
// folding its segments, and the step from sums to results. A block that has all of a row and `attention_combine` both
// use it, and so split-KV changes no bit.
#pragma once

#include "common/activate.h"
#include "ops/attention/spec.h"

#ifdef __CUDA_ARCH__
#include "device/ptx/approximate.cuh"
#else
#include <cmath>

#include "cpu/approximate.h"
#endif

namespace samebits::ops::attention {

/// The special-function unit, or its model.
#ifdef __CUDA_ARCH__
namespace unit = ptx;
#else
namespace unit = cpu::approximate;
#endif

inline constexpr float log2_e = 1.4426950408889634F;
inline constexpr float ln_2 = 0.6931471805599453F;

constexpr float negative_infinity() { return float_of(0xff800000); }

/// A row's *reference* stands in for its running maximum. It is raised so that a tile's weights fit their type. FP8 has
/// no range to spare, so there the largest weight so far is always the same power of 2.
template <DType Type>
SB_EITHER_SIDE float raised_reference(float reference, float tile_max, float scale) {
  float raised = fmaxf(reference, no_maximum);
  if constexpr (is_fp8(Type)) {
    raised = fmaxf(raised, fmaf(tile_max, scale, -fp8_probability_log2));
  } else if (fmaf(tile_max, scale, -raised) > lazy_headroom_log2) {
    raised = tile_max * scale;
  }
  return raised;
}

/// What goes with a row's sums of weighted values.
struct RowTotals {
  float reference = no_maximum;
  float exact = 0;    // Σ weights. In FP8 it serves the LSE alone.
  float rounded = 0;  // FP8 only: Σ weights as the tensor core saw them, so that rounding them all one way cancels
};

/// Folds one more segment into the later ones. A segment that the row can't see changes nothing in it.
struct Merge {
  float old_factor;
  float added_factor;

  /// The new reference is the higher of the two.
  static SB_EITHER_SIDE Merge of(float old_reference, float added_reference) {
    const float reference = fmaxf(old_reference, added_reference);
    return {unit::exp2(old_reference - reference), unit::exp2(added_reference - reference)};
  }

  SB_EITHER_SIDE float operator()(float old, float added) const { return fmaf(old, old_factor, added * added_factor); }

  SB_EITHER_SIDE RowTotals operator()(const RowTotals& old, const RowTotals& added) const {
    return {fmaxf(old.reference, added.reference), (*this)(old.exact, added.exact),
            (*this)(old.rounded, added.rounded)};
  }
};

/// Turns a whole row's sums into its results.
template <bool Fp8>
class Finish {
 public:
  Finish() = default;

  /// No sink is a sink of −∞, whose weight is 0.
  SB_EITHER_SIDE Finish(const RowTotals& row, bool real, float sink, const Vector& v_scale, int kv_head) {
    const float weights = Fp8 ? row.rounded : row.exact;
    const float max = fmaxf(row.reference, sink * log2_e);
    const bool lost = is_beyond_precision(row.reference);
    const float rescale = lost ? float_of(0x7fffffff) : unit::exp2(row.reference - max);
    const float sink_weight = unit::exp2(sink * log2_e - max);
    blank = (weights == 0.0F && !lost) || !real;
    lse = blank ? sink : (max + unit::log2(fmaf(row.exact, rescale, sink_weight))) * ln_2;
    factor_ = rescale * unit::reciprocal(fmaf(weights, rescale, sink_weight)) * v_scale.f32_or(kv_head, 1);
  }

  /// The output before `out_scale`, unless the row is blank. Adding +0 gives every zero one sign, whatever number of
  /// unseen tiles it went through.
  SB_EITHER_SIDE float operator()(float sum) const { return fmaf(sum, factor_, 0.0F); }

  bool blank = true;  // the output is 0
  float lse = 0;

 private:
  float factor_ = 0;
};

constexpr i64 offset_of(const View4& view, int batch, int token, int head) {
  return batch * view.stride[0] + token * view.stride[1] + head * view.stride[2];
}

}  // namespace samebits::ops::attention
