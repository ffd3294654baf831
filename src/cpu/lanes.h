// Vectors of floats for code that is compiled twice: portably, and for AVX2. Lanes are independent and every operation
// is IEEE's, so the width doesn't show in the bits. Each build has a namespace of its own, and shares no function.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/base.h"

// An *_avx2.cpp file defines this first. `__AVX2__` can't tell the builds apart: -march=native sets it for both.
#ifdef SAMEBITS_AVX2_BUILD
#define SAMEBITS_BUILD avx2
#else
#define SAMEBITS_BUILD portable
#endif

namespace samebits::cpu {
inline namespace SAMEBITS_BUILD {

#ifdef __AVX2__
inline constexpr int lanes = 8;
#else
inline constexpr int lanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int __attribute__((vector_size(4 * lanes)));
using Words = u32 __attribute__((vector_size(4 * lanes)));

template <class To, class From>
To as(From bits) {
  return __builtin_bit_cast(To, bits);
}

/// Subtracting +0 keeps the sign of a zero.
inline Floats splat(float value) { return value - Floats{}; }

inline Floats load_lanes(const float* from) {
  Floats values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

inline void store_lanes(float* to, Floats values) { __builtin_memcpy(to, &values, sizeof values); }

/// `b` where either is NaN.
template <class Lanes>
Lanes max(Lanes a, Lanes b) {
  return a > b ? a : b;
}

template <class Lanes>
Lanes min(Lanes a, Lanes b) {
  return a < b ? a : b;
}

inline Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  for (int lane = 0; lane < lanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

/// 2^x within 2 units in the last place, and exactly for a whole x. It is 0 below 2^−126, and infinite from 2^127.5.
inline Floats exp2(Floats x) {
  // Adding this rounds x to a whole number, and leaves that number's biased exponent in the low bits.
  constexpr float shift = 0x1.8p23F + 127;
  const Floats shifted = x + shift;
  const Floats fraction = x - (shifted - shift);

  constexpr float taylor[] = {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F,
                              0.24022651F,   0.69314718F,   1};  // ln(2)^n / n!
  Floats power = fma(splat(1.5252734e-5F), fraction, splat(1.5403530e-4F));
  for (const float coefficient : taylor) power = fma(power, fraction, splat(coefficient));
  power *= as<Floats>(as<Words>(shifted) << 23);
  return x < -126 ? 0 : x > 128 ? __builtin_inff() : power;
}

inline float exp2(float x) { return exp2(splat(x))[0]; }

}  // namespace SAMEBITS_BUILD
}  // namespace samebits::cpu
