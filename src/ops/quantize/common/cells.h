// Cuts a block-scaled tensor into cells: rectangles that are found in its values, its data and its scales at once.
// To `quantize`, a cell is a block. To `dequantize`, it is a run, or a few runs under the same scales.
#pragma once

#include "common/base.h"

namespace samebits::ops::quantize {

/// A place or a step in each of the three tensors, in its own elements.
struct Offsets {
  i64 values = 0;
  i64 data = 0;
  i64 scale = 0;
};

struct Cell {
  Offsets first;
  i64 length = 0;  // in values
  int rows = 0;
};

struct CellAxis {
  i64 count = 1;
  Offsets step;
  int scale_shift = 0;  // 2^scale_shift cells share one step of the scale
  // What the last cell along this axis lacks.
  short missing_length = 0;
  short missing_rows = 0;
  u64 reciprocal = 0;  // ⌊(2^64 − 1) / count⌋

  /// index / count, without the GPU's slow subroutine. The product falls short of the quotient by at most 1.
  [[nodiscard]] constexpr i64 quotient(i64 index) const {
#ifdef __CUDA_ARCH__
    const auto estimate = static_cast<i64>(__umul64hi(index, reciprocal));
#else
    const auto estimate = static_cast<i64>(static_cast<__uint128_t>(index) * reciprocal >> 64);
#endif
    return index - estimate * count < count ? estimate : estimate + 1;
  }
};

/// The axes go from the innermost outward, merged where all three tensors allow.
struct Cells {
  CellAxis axes[8];
  int rank = 1;
  i64 count = 0;

  // A whole cell, and the steps inside it. FP4 data takes one step `along` for every two values.
  i64 length = 0;
  int rows = 1;
  Offsets along;
  Offsets down;

  [[nodiscard]] constexpr Cell operator[](i64 index) const {
    Cell cell = {.first = {}, .length = length, .rows = rows};
    const auto advance = [&](const CellAxis& axis, i64 position) {
      cell.first.values += position * axis.step.values;
      cell.first.data += position * axis.step.data;
      cell.first.scale += (position >> axis.scale_shift) * axis.step.scale;
      if (position + 1 == axis.count) {
        cell.length -= axis.missing_length;
        cell.rows -= axis.missing_rows;
      }
    };
    // The outermost axis needs no division, so dense tensors of whole blocks need none.
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis + 1 < rank; ++axis) {
      const i64 outer = axes[axis].quotient(index);
      advance(axes[axis], index - outer * axes[axis].count);
      index = outer;
    }
    advance(axes[rank - 1], index);
    return cell;
  }
};

}  // namespace samebits::ops::quantize
