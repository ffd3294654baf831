// The arithmetic that the GPU and the CPU share.
#pragma once

#include "common/base.h"

namespace samebits::ops::quantize {

/// The bits of |x|, given those of an FP32 x, and 0 if x is not finite. They order as the magnitudes do.
constexpr u32 finite_magnitude(u32 bits) {
  const u32 magnitude = bits & 0x7FFFFFFF;
  return magnitude < 0x7F800000 ? magnitude : 0;
}

/// The scale that takes `amax` to the largest value of an FP8 type.
constexpr float scale_for(float amax, DType element) {
  constexpr float least_normal = 0x1p-126F;
  return amax == 0 ? 1.0F : greater(amax / (element == DType::e4m3 ? 448.0F : 57344.0F), least_normal);
}

/// A value on its way to the type `to`: into FP8 it is quantized, and out of FP8 dequantized.
constexpr float rescaled(float value, float scale, DType to) { return is_fp8(to) ? value / scale : value * scale; }

}  // namespace samebits::ops::quantize
