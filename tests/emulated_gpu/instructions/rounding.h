// What the floating-point instructions share.
#pragma once

#include <cmath>

#include "cpu/formats.h"
#include "machine/program.h"

namespace samebits::emulated {

/// Arithmetic in FP32 returns only one NaN.
inline float canonical(float x) { return std::isnan(x) ? std::bit_cast<float>(0x7FFFFFFF) : x; }
inline double canonical(double x) { return x; }

template <class T>
T flushed(T x) {
  return std::abs(x) < std::numeric_limits<T>::min() ? std::copysign(T{0}, x) : x;
}

/// To the range from 0 to 1. NaN becomes 0.
template <class T>
T saturated(T x) {
  return x > 0 ? lesser(x, T{1}) : 0;
}

/// Rounds to odd, given the nearest FP32 and the sign of what that lacks. A second rounding, to a narrower format, then
/// gives what a single one would.
inline float to_odd(float nearest, double lack) {
  const u32 bits = std::bit_cast<u32>(nearest);
  const bool moves = std::isfinite(nearest) && lack != 0 && bits % 2 == 0;
  return std::bit_cast<float>(bits + (!moves ? 0 : std::signbit(lack) == std::signbit(nearest) ? 1 : -1));
}

/// `cpu::encode` for the 16-bit types, without its branches.
template <DType Format>
u32 encode_half(float x) {
  if constexpr (Format == DType::f16) return cpu::encode(Format, x);
  const u32 bits = std::bit_cast<u32>(x);
  return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/// `cpu::widen` for the low half of `code`, without its branches.
template <DType Format>
float widen_half(u32 code) {
  if constexpr (Format == DType::bf16) return std::bit_cast<float>(code << 16);
  const u32 magnitude = code & 0x7FFF;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224U << 23 : 112U << 23);
  const u32 subnormal = std::bit_cast<u32>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (code & 0x8000) << 16);
}

}  // namespace samebits::emulated
