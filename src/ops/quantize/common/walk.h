// Cuts two tensors of one shape and any strides into runs along their innermost axis.
#pragma once

#include "common/base.h"

namespace samebits::ops::quantize {

struct Axis {
  i64 extent = 1;
  i64 from_stride = 1;  // in elements
  i64 to_stride = 1;
};

/// Where a run starts in each tensor, in elements.
struct Run {
  i64 from = 0;
  i64 to = 0;
  int length = 0;
};

/// The axes from the innermost outward, merged where both tensors allow. Contiguous tensors have one.
struct Walk {
  Axis axes[8];
  int rank = 1;
  i64 rows = 1;  // the product of the outer extents

  [[nodiscard]] constexpr const Axis& inner() const { return axes[0]; }

  /// How many runs of at most `length` elements cover the tensors.
  [[nodiscard]] constexpr i64 runs(int length) const { return rows * ceil_div<i64>(inner().extent, length); }

  [[nodiscard]] constexpr Run run(i64 index, int length) const {
    // Takes the next digit off `index`. The outermost needs no division, so contiguous tensors need none.
    const auto digit = [&](int axis, i64 base) {
      const i64 whole = index;
      index = axis + 1 == rank ? 0 : whole / base;
      return whole - index * base;
    };
    const i64 first = digit(0, ceil_div<i64>(inner().extent, length)) * length;
    Run result = {first * inner().from_stride, first * inner().to_stride,
                  static_cast<int>(lesser<i64>(inner().extent - first, length))};
#ifdef __CUDA_ARCH__
#pragma unroll 1  // NVRTC 13.5 would repeat the 64-bit division for every axis
#endif
    for (int axis = 1; axis < rank; ++axis) {
      const i64 position = digit(axis, axes[axis].extent);
      result.from += position * axes[axis].from_stride;
      result.to += position * axes[axis].to_stride;
    }
    return result;
  }
};

}  // namespace samebits::ops::quantize
