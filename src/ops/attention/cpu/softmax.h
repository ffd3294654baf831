// One row's online softmax over a segment, with the bits of common/logits.cuh and common/softmax.cuh.
#pragma once

#include <cstring>

#include "cpu/formats.h"
#include "ops/attention/row.h"

namespace samebits::ops::attention {

class RowSoftmax {
 public:
  RowSoftmax() = default;

  /// `scale` turns q·k into a natural logit, before any cap. A `softcap` of 0 is none.
  RowSoftmax(float scale, float softcap)
      : capped_(softcap > 0),
        factor_(capped_      ? scale / softcap
                : scale == 0 ? 0
                             : std::copysign(1.0F, scale)),
        scale_(capped_      ? softcap * log2_e
               : scale == 0 ? 1
                            : std::abs(scale * log2_e)) {}

  /// Turns a tile's products q·k, which it overwrites, into its weights. Those outside `visible` are 0.
  template <DType Type>
  void weigh(float* scores, Range visible, u8* weights) {
    float highest = negative_infinity();
    for (int j = visible.begin; j < visible.end; ++j) {
      scores[j] = capped_ ? unit::tanh(scores[j] * factor_) : scores[j] * factor_;
      highest = greater(highest, scores[j]);  // which passes over NaN
    }
    const float raised = raised_reference<Type>(reference_, highest, scale_);
    rescale_ = unit::exp2(reference_ - raised);
    reference_ = raised;

    float tile_sums[lanes] = {};
    std::memset(weights, 0, i64{key_tile} * size_of(Type));
    for (int j = visible.begin; j < visible.end; ++j) {
      const float weight = unit::exp2(std::fma(scores[j], scale_, -raised));
      tile_sums[j / 2 % lanes] += weight;
      cpu::store(weights, Type, j, weight);
    }
    for (int lane = 0; lane < lanes; ++lane) sums_[lane] = std::fma(sums_[lane], rescale_, tile_sums[lane]);
  }

  /// In 16 bits, brings the sums of weighted values to the last tile's reference.
  void rescale(float* sums, i64 count) const {
    for (i64 d = 0; rescale_ != 1 && d < count; ++d) sums[d] *= rescale_;
  }

  /// In FP8, adds the tensor core's sums over the last tile: that of its weights, and those of its weighted values.
  void promote(float weights, const float* values, float* sums, i64 count) {
    rounded_ = std::fma(rounded_, rescale_, weights);
    for (i64 d = 0; d < count; ++d) sums[d] = std::fma(sums[d], rescale_, values[d]);
  }

  /// Ends the segment, and starts the next.
  RowTotals close() {
    const RowTotals totals = {reference_, (sums_[0] + sums_[1]) + (sums_[2] + sums_[3]), rounded_};
    reference_ = no_maximum;
    rounded_ = sums_[0] = sums_[1] = sums_[2] = sums_[3] = 0;
    return totals;
  }

 private:
  /// On a GPU this many threads share a row. They take its keys two at a time, in turn, and each keeps its own sum.
  static constexpr int lanes = 4;

  bool capped_ = false;  // a logit, in base 2, is tanh(factor · q·k) · scale if so, and else factor · q·k · scale
  float factor_ = 1;     // without a cap, just a sign
  float scale_ = 1;      // positive, so that it keeps the order of scores
  float reference_ = no_maximum;
  float rescale_ = 1;
  float sums_[lanes] = {};
  float rounded_ = 0;
};

}  // namespace samebits::ops::attention
