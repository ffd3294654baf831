// The floating-point formats on the host. Rounding equals the GPU's `cvt.rn`, with `.satfinite` for FP8 and FP4.
#pragma once

#include <bit>
#include <cstring>
#include <limits>

#include "common/base.h"
#include "common/e8m0.h"

namespace samebits::cpu {

/// The bit layout of a format: a sign, a biased exponent and a fraction.
struct Encoding {
  int exponent_bits = 0;
  int fraction_bits = 0;
  u32 largest = 0;        // the code of the largest finite value
  bool infinite = false;  // the next code is infinity; all others above `largest` are NaN

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  /// The exponent of the least normal value.
  [[nodiscard]] constexpr int min_exponent() const { return 1 - bias(); }
  [[nodiscard]] constexpr u32 sign() const { return 1U << (exponent_bits + fraction_bits); }
  /// The one NaN that the GPU produces.
  [[nodiscard]] constexpr u32 nan() const { return sign() - 1; }
};

/// `type` is a floating-point type with a sign. A code of `e2m1x2` is one of its two, and NaN encodes as 6.
constexpr Encoding encoding_of(DType type) {
  switch (type) {
    case DType::bf16: return {8, 7, 0x7F7F, true};
    case DType::f16: return {5, 10, 0x7BFF, true};
    case DType::e4m3: return {4, 3, 0x7E, false};
    case DType::e5m2: return {5, 2, 0x7B, true};
    case DType::e2m1x2: return {2, 1, 0x7, false};
    default: return {8, 23, 0x7F7FFFFF, true};
  }
}

/// 2^exponent, for an exponent from −126 to 127.
constexpr float power_of_two(int exponent) { return std::bit_cast<float>(static_cast<u32>(exponent + 127) << 23); }

/// The exact value of a code.
constexpr float widen(DType type, u32 code) {
  if (type == DType::f32) return std::bit_cast<float>(code);
  if (type == DType::bf16) return std::bit_cast<float>(code << 16);
  if (type == DType::e8m0) return e8m0_value(code);

  const Encoding format = encoding_of(type);
  const u32 magnitude = code & (format.sign() - 1);
  float value = 0;
  if (magnitude > format.largest) {
    const bool infinite = format.infinite && magnitude == format.largest + 1;
    value = infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  } else if (magnitude >> format.fraction_bits == 0) {
    value = static_cast<float>(magnitude) * power_of_two(format.min_exponent() - format.fraction_bits);
  } else {
    const u32 rebias = static_cast<u32>(127 - format.bias()) << 23;
    value = std::bit_cast<float>((magnitude << (23 - format.fraction_bits)) + rebias);
  }
  return std::bit_cast<float>(std::bit_cast<u32>(value) | (code & format.sign()) * (0x80000000U / format.sign()));
}

/// The nearest code, ties to even. Overflow gives infinity in 16 bits, and the largest finite value in fewer.
constexpr u32 encode(DType type, float value) {
  const Encoding format = encoding_of(type);
  const u32 bits = std::bit_cast<u32>(value);
  const u32 magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return format.nan();
  if (type == DType::f32) return bits;

  // Line the significand up under the target's exponent field, so that a carry out of the fraction raises it.
  const int field = greater(static_cast<int>(magnitude >> 23), 1);
  const int target_field = field - 127 + format.bias();
  const u32 significand = magnitude - (static_cast<u32>(field - 1) << 23);
  const u32 wide = significand + (static_cast<u32>(greater(target_field - 1, 0)) << 23);
  const int dropped = lesser(23 - format.fraction_bits + greater(1 - target_field, 0), 31);
  const u32 code = (wide + (1U << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped;
  return lesser(code, size_of(type) == 1 ? format.largest : format.largest + 1) | (bits >> 31) * format.sign();
}

/// `value` rounded to `type`.
constexpr float round_to(DType type, float value) { return widen(type, encode(type, value)); }

/// Element `index` of a floating-point array.
inline float load(const void* data, DType type, i64 index) {
  const auto read = [&](auto code) {
    std::memcpy(&code, static_cast<const u8*>(data) + index * i64{sizeof code}, sizeof code);
    return widen(type, code);
  };
  return size_of(type) == 1 ? read(u8{}) : is_16_bit(type) ? read(u16{}) : read(u32{});
}

inline float load(const Vector& vector, i64 index) { return load(vector.data, vector.dtype, index * vector.stride); }

/// Rounds `value` into element `index` of a floating-point array.
inline void store(void* data, DType type, i64 index, float value) {
  const auto write = [&](auto code) {
    std::memcpy(static_cast<u8*>(data) + index * i64{sizeof code}, &code, sizeof code);
  };
  const u32 code = encode(type, value);
  is_fp8(type) ? write(static_cast<u8>(code)) : is_16_bit(type) ? write(static_cast<u16>(code)) : write(code);
}

}  // namespace samebits::cpu
