// E8M0, the scale of the MX formats: an FP32's exponent field alone. Kernels include this file too.
#pragma once

#include "common/base.h"

namespace samebits {

constexpr u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
constexpr float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

/// 2^(code − 127), which for code 0 is subnormal. Code 255 is NaN.
constexpr float e8m0_value(u32 code) { return float_of(code == 255 ? 0x7FFFFFFF : greater(code << 23, 1U << 22)); }

/// The inverse of `e8m0_value`.
constexpr u8 e8m0_code(float value) { return static_cast<u8>(bits_of(value) >> 23); }

}  // namespace samebits
