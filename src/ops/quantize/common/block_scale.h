// The rule that gives a block of values its scale, for every kernel that quantizes and for the CPU:
//
//   amax    = the largest `amax_term` of the block's values
//   scale   = block_scale(amax), which `scale_type(format)` holds exactly
//   element = value × `reciprocal_of` the scale, rounded to nearest even and saturating
#pragma once

#include "common/blocks.h"
#include "common/e8m0.h"
#include "ops/quantize/spec.h"

namespace samebits::ops::quantize {

/// What a value adds to its block's amax, both as FP32 bits, which order as integers. An FP8 element keeps its own NaN.
/// FP4 has none, so there a NaN outweighs everything, and makes the scale NaN.
constexpr u32 amax_term(Format format, u32 bits) {
  return is_fp4(format) && (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFFFFF : finite_magnitude(bits);
}

/// The least E8M0 value under which `amax` does not exceed `largest`.
constexpr float power_of_two_scale(u32 amax, float largest) {
  // The addition carries into the exponent if the fraction of `amax` is above that of `largest`.
  const int exponent = static_cast<int>((amax + (~bits_of(largest) & 0x7FFFFF)) >> 23);
  return e8m0_value(greater(exponent - static_cast<int>(bits_of(largest) >> 23) + 127, 0));
}

/// The nearest positive E4M3 value, ties to even. NaN gives the least.
constexpr float nearest_e4m3_scale(float ratio) {
  const float held = ratio > 0x1p-9F ? lesser(ratio, largest_of(DType::e4m3)) : 0x1p-9F;
  // The last bit of `shifter` is worth one E4M3 step at this magnitude, so the sum rounds to a step.
  const float shifter = float_of(bits_of(greater(held, 0x1p-6F)) & 0x7F800000) * 0x1p20F;
  return held + shifter - shifter;
}

/// `global_scale` matters only to NVFP4, here and below.
constexpr float block_scale(Format format, DType element, u32 amax, float global_scale) {
  if (is_fp4(format) && amax > 0x7F800000) return float_of(0x7FFFFFFF);
  switch (format) {
    case Format::fp8_row: return scale_for(float_of(amax), element);
    case Format::mxfp8:
    case Format::mxfp4: return power_of_two_scale(amax, largest_of(element));
    case Format::nvfp4: return nearest_e4m3_scale(float_of(amax) / (largest_of(element) * global_scale));
    default: return greater(float_of(amax), 1e-4F) / largest_of(element);
  }
}

/// One division serves the whole block. NaN stays NaN.
constexpr float reciprocal_of(Format format, float scale, float global_scale) {
  if (scale_type(format) == DType::e8m0) {
    const u32 code = e8m0_code(scale);  // a finite amax gives at most 253
    return code == 255 ? scale : float_of((254 - code) << 23);
  }
  // Under a tiny global scale of the caller's, an infinite reciprocal would turn zeros into NaN.
  return format == Format::nvfp4 ? lesser(1.0F / (scale * global_scale), 0x1.FFFFFEp127F) : 1.0F / scale;
}

/// The value of an element. NVFP4's first product is exact, so every format rounds once.
constexpr float dequantized(Format format, float element, float scale, float global_scale) {
  return format == Format::nvfp4 ? element * scale * global_scale : element * scale;
}

}  // namespace samebits::ops::quantize
