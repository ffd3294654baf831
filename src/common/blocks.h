// What sets the block-scaled formats apart. Kernels include this file too.
#pragma once

#include "common/base.h"

namespace samebits {

/// How many values along the axis share a scale, or 0 if all do.
constexpr int block_length(Format format) {
  switch (format) {
    case Format::fp8_1x128:
    case Format::fp8_128x128: return 128;
    case Format::mxfp8:
    case Format::mxfp4: return 32;
    case Format::nvfp4: return 16;
    default: return 0;
  }
}

/// How many along the other of the last two axes.
constexpr int block_rows(Format format) { return format == Format::fp8_128x128 ? 128 : 1; }

/// How many values one element of `data` holds.
constexpr int packing(Format format) { return is_fp4(format) ? 2 : 1; }

/// What data of this type holds, and what the scales hold, also where either is given as `uint8`.
constexpr DType element_type(Format format, DType data) { return is_fp4(format) ? DType::e2m1x2 : data; }

constexpr DType scale_type(Format format) {
  if (format == Format::mxfp8 || format == Format::mxfp4) return DType::e8m0;
  return format == Format::nvfp4 ? DType::e4m3 : DType::f32;
}

}  // namespace samebits
