// The arithmetic that the GPU and the CPU share.
#pragma once

#include "common/base.h"

namespace samebits::ops::quantize {

/// The bits of |x|, given those of an FP32 x, and 0 if x is not finite. They order as the magnitudes do.
constexpr u32 finite_magnitude(u32 bits) {
  const u32 magnitude = bits & 0x7FFFFFFF;
  return magnitude < 0x7F800000 ? magnitude : 0;
}

constexpr float largest_of(DType element) {
  if (element == DType::e2m1x2) return 6.0F;
  return element == DType::e4m3 ? 448.0F : 57344.0F;
}

/// The scale that takes `amax` to the largest value of an FP8 type. It is normal, so its reciprocal is finite.
constexpr float scale_for(float amax, DType element) {
  return amax == 0 ? 1.0F : greater(amax / largest_of(element), 0x1p-126F);
}

/// NVFP4's global scale takes `amax` to the largest element under the largest block scale. Its product with the least
/// block scale, 2^-9, is normal.
constexpr float global_scale_for(float amax) {
  return amax == 0 ? 1.0F : greater(amax / (largest_of(DType::e2m1x2) * largest_of(DType::e4m3)), 0x1p-117F);
}

/// A value on its way to the type `to`: into FP8 it is quantized, and out of FP8 dequantized.
constexpr float rescaled(float value, float scale, DType to) { return is_fp8(to) ? value / scale : value * scale; }

}  // namespace samebits::ops::quantize
