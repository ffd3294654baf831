// exp, log and log1p in IEEE operations alone, so that the GPU and the CPU return the same bits. Only a NaN's payload
// may differ. The polynomials are minimax fits of the relative error.
#pragma once

#include "common/activate.h"

namespace samebits::elementary {

using activation_steps::at_least;
using activation_steps::at_most;
using activation_steps::exponent_shifter;
using activation_steps::fused;
using activation_steps::magnitude;
using activation_steps::polynomial;

constexpr u32 infinity_bits = 0x7F800000;
constexpr u32 nan_bits = 0x7FFFFFFF;

/// The integer n that is nearest to x / ln 2, plus `exponent_shifter`.
SB_EITHER_SIDE float shifted_exponent(float x) { return fused(x, 1.442695F, exponent_shifter); }

/// e^x / 2^n, for that n. The first step of the reduction is exact.
SB_EITHER_SIDE float exp_significand(float x, float n) {
  const float r = fused(n, 1.9046542e-9F, fused(n, -0.6931472F, x));
  return polynomial(r, 1.0F, 1.0F, 0.49999994F, 0.16666521F, 0.041668262F, 0.008368672F, 0.0013820967F);
}

/// e^x for x up to 88, within 1 ulp. It is +0 below −87.68, and otherwise equals `exp`, which takes longer.
SB_EITHER_SIDE float exp_flushed(float x) {
  const float held = at_least(x, -88);
  const float shifted = shifted_exponent(held);
  return exp_significand(held, shifted - exponent_shifter) * float_of(bits_of(shifted) << 23);
}

/// e^x, within 1 ulp. It overflows to ∞ and underflows gradually. exp(±0) is 1.
SB_EITHER_SIDE float exp(float x) {
  const float held = at_most(at_least(x, -105), 89);
  const float shifted = shifted_exponent(held);
  // 2^n may be outside FP32's range, so it comes in two factors.
  const u32 biased_twice = bits_of(shifted) - bits_of(exponent_shifter) + 254;
  const u32 first = biased_twice >> 1;
  return exp_significand(held, shifted - exponent_shifter) * float_of(first << 23) *
         float_of((biased_twice - first) << 23);
}

/// The n, placed in an exponent's field, for which x / 2^n is from √½ to √2. `x` is positive and normal.
SB_EITHER_SIDE u32 log_exponent(float x) { return (bits_of(x) - bits_of(0.70710677F)) & 0xFF800000; }

/// n · ln 2 + log(1 + f), for 1 + f from √½ to √2.
SB_EITHER_SIDE float log_of_parts(int n, float f) {
  const auto exponent = static_cast<float>(n);
  const float tail = polynomial(f, -0.49999988F, 0.33333325F, -0.2500161F, 0.20002013F, -0.1660843F, 0.14180596F,
                                -0.132475F, 0.12914729F, -0.0762317F);
  return fused(exponent, 0.6931472F, f + fused(tail * f, f, exponent * -1.9046542e-9F));
}

/// The logarithm of what is not positive and finite.
SB_EITHER_SIDE float log_of_special(float x) {
  if (x == 0) return -float_of(infinity_bits);
  return float_of(x > 0 ? infinity_bits : nan_bits);
}

/// The natural logarithm, within 1 ulp. log(1) is +0, log(±0) is −∞, and a negative number gives NaN.
SB_EITHER_SIDE float log(float x) {
  const bool subnormal = x < 0x1p-126F;
  const float normal = subnormal ? x * 0x1p23F : x;
  const u32 exponent = log_exponent(normal);
  const int n = (static_cast<int>(exponent) >> 23) - (subnormal ? 23 : 0);
  const float result = log_of_parts(n, float_of(bits_of(normal) - exponent) - 1);
  return x > 0 && x < float_of(infinity_bits) ? result : log_of_special(x);
}

/// log(1 + x), within 1.5 ulp. log1p(±0) is +0.
SB_EITHER_SIDE float log1p(float x) {
  const float sum = 1 + x;
  const u32 exponent = log_exponent(sum);
  const int n = static_cast<int>(exponent) >> 23;
  // (1 + x) / 2^n − 1, from x itself and not from the rounded sum. 4 / 2^n is normal for every n.
  const float inverse = 0.25F * float_of(bits_of(4.0F) - exponent);
  const float result = log_of_parts(n, fused(x, inverse, inverse - 1));
  return sum > 0 && sum < float_of(infinity_bits) ? result : log_of_special(sum);
}

}  // namespace samebits::elementary
