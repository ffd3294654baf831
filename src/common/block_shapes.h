// The shapes of an operand's values, data and scales. The axis has passed `check::block_axis`.
#pragma once

#include "common/blocks.h"
#include "samebits/tensor.h"

namespace samebits {

inline Dims values_shape(const Operand& operand) {
  Dims shape = operand.data.shape;
  if (is_fp4(operand.format)) shape[operand.axis] *= 2;
  return shape;
}

inline Dims data_shape(Format format, Dims values, int axis) {
  if (is_fp4(format)) values[axis] /= 2;
  return values;
}

inline Dims scale_shape(Format format, Dims values, int axis) {
  if (!is_block_scaled(format)) return {};
  const auto count_blocks = [&](int along) { values[along] = ceil_div<i64>(values[along], block_length(format)); };
  if (format == Format::fp8_row) {
    values[axis] = 1;
  } else if (format == Format::fp8_128x128) {
    count_blocks(-2);
    count_blocks(-1);
  } else {
    count_blocks(axis);
  }
  return values;
}

}  // namespace samebits
