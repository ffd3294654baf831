// What the GEMM's back ends must agree on. docs/numerics.md gives the whole order of arithmetic.
#pragma once

#include "common/base.h"

namespace samebits::ops::gemm {

/// FP8 sums move to FP32 after this much of K, which is also where block scales apply.
inline constexpr int promotion_k = 128;

enum class Scaling : u8 {
  tensor,  // one scale or none, applied at the end
  row,     // applied at the end too
  block,   // one for each `promotion_k` of K, and each row or 128 rows
};

/// An operand's FP32 scales.
struct Scales {
  const float* data = nullptr;  // null: 1
  i64 stride[4] = {};           // along the two batch axes, the rows or blocks of rows, and the blocks of K
  int rows_log2 = 0;            // 7 where 128 rows share a scale
  Scaling kind = Scaling::tensor;

  [[nodiscard]] constexpr const float* of_row(i64 outer, i64 inner, i64 row) const {
    return data + outer * stride[0] + inner * stride[1] + (row >> rows_log2) * stride[2];
  }

  /// A partial sum is added as fma(partial, a's × b's, sum).
  [[nodiscard]] constexpr float for_block(i64 outer, i64 inner, i64 row, i64 block) const {
    return kind == Scaling::block ? of_row(outer, inner, row)[block * stride[3]] : 1.0F;
  }

  /// The whole sum is multiplied by (alpha × a's) × b's.
  [[nodiscard]] constexpr float for_sum(i64 outer, i64 inner, i64 row) const {
    return kind != Scaling::block && data != nullptr ? *of_row(outer, inner, row) : 1.0F;
  }
};

}  // namespace samebits::ops::gemm
