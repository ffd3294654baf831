// Activation functions in IEEE operations alone, so that the GPU and the CPU return the same bits.
//
// SiLU and the GELUs are x · F(x), where F(x) + F(−x) = 1. That equals max(x, 0) − |x| · F(−|x|), whose second term is
// small and free of cancellation. |x| is held to where F(−|x|) comes out as 0, so that ±∞ gives the limit, and a NaN
// passes through the first term.
#pragma once

#include "common/base.h"
#include "common/e8m0.h"
#include "samebits/activation.h"

// These can't be constexpr, which is how other code serves both the host and kernels.
#ifdef __CUDA_ARCH__
#define SB_EITHER_SIDE __device__ inline
#else
#define SB_EITHER_SIDE inline
#endif

namespace samebits {
namespace activation_steps {

/// A NaN `x` stays. `bound` is neither NaN nor −0.
SB_EITHER_SIDE float at_least(float x, float bound) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
#else
  return x <= bound ? bound : x;
#endif
}

/// A NaN `x` stays. `bound` is positive.
SB_EITHER_SIDE float at_most(float x, float bound) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
#else
  return x >= bound ? bound : x;
#endif
}

#ifdef __CUDA_ARCH__
SB_EITHER_SIDE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
SB_EITHER_SIDE float magnitude(float x) { return fabsf(x); }
#else
SB_EITHER_SIDE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
SB_EITHER_SIDE float magnitude(float x) { return __builtin_fabsf(x); }
#endif

/// Horner's rule, given the constant term first.
template <class... Higher>
SB_EITHER_SIDE float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fused(polynomial(x, higher...), x, constant);
  }
}

/// Adding this rounds a small number to an integer, and leaves it in the low bits with an exponent's bias.
constexpr float exponent_shifter = 0x1.8p23F + 127;

/// 2^(n + fraction), given `shifted` = n + `exponent_shifter` and a fraction within ±½. It is 0 for n = −127.
SB_EITHER_SIDE float two_to_the_sum(float shifted, float fraction) {
  return polynomial(fraction, 1.0F, 0.693147F, 0.24022242F, 0.055507336F, 0.009671517F, 0.0013264739F) *
         float_of(bits_of(shifted) << 23);
}

/// 2^y, for y from −127.5 to 0. It is 0 below −126.5.
SB_EITHER_SIDE float two_to_the(float y) {
  const float shifted = y + exponent_shifter;
  return two_to_the_sum(shifted, y - (shifted - exponent_shifter));
}

/// 1 / (1 + e), for e from 0 to 1: a seed of 9 bits, and one step that triples them.
SB_EITHER_SIDE float reciprocal_of_one_plus(float e) {
  const float seed = polynomial(e, 1.0F, -0.95649475F, 0.69249254F, -0.23707819F);
  const float error = fused(-e, seed, 1.0F - seed);
  return fused(seed, fused(error, error, error), seed);
}

/// x · sigmoid(z), given t = |x| and y = −|z| · log2(e), for a z of the sign of x.
SB_EITHER_SIDE float times_sigmoid(float x, float t, float y) {
  const float e = two_to_the(y);
  return fused(-t * e, reciprocal_of_one_plus(e), at_least(x, 0));
}

SB_EITHER_SIDE float silu(float x, float slope) {
  const float y = at_least(magnitude(x) * (slope * -1.442695F), -127);
  return times_sigmoid(x, at_most(magnitude(x), 0x1.FFFFFEp127F), y);
}

/// (1 + tanh(u)) / 2 is sigmoid(2u).
SB_EITHER_SIDE float gelu_tanh(float x) {
  const float t = at_most(magnitude(x), 10.03F);
  return times_sigmoid(x, t, t * fused(t * t, -0.10294324F, -2.3022082F));
}

constexpr float normal_tail_bound = 10.293F;

/// Φ(−t), for t from 0 to that bound. The polynomial is a minimax fit of its log2, weighted by what it adds to GELU.
SB_EITHER_SIDE float normal_tail(float t) {
  return two_to_the(polynomial(t, -1.0F, -1.1511078F, -0.45918232F, -0.05257991F, 0.0071889437F, -0.00023525002F,
                               -0.00014484258F, 3.057877e-05F, -2.0938876e-06F));
}

SB_EITHER_SIDE float gelu(float x) {
  const float t = at_most(magnitude(x), normal_tail_bound);
  return fused(-t, normal_tail(t), at_least(x, 0));
}

SB_EITHER_SIDE float sigmoid(float x, float slope) {
  const float e = two_to_the(at_least(magnitude(x) * (slope * -1.442695F), -127));
  return (x < 0 ? e : 1.0F) * reciprocal_of_one_plus(e);
}

/// Near 0, tanh comes from its series, since 1 − e would cancel.
SB_EITHER_SIDE float softcap(float x, float limit) {
  const float t = magnitude(x) / limit;
  const float e = two_to_the(at_least(t * -2.88539F, -127));
  const float far = (x < 0 ? -limit : limit) * ((1.0F - e) * reciprocal_of_one_plus(e));
  return t < 0.25F ? x * polynomial(t * t, 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835) : far;
}

}  // namespace activation_steps

/// For a gated kind, the function of the gate. The slope is positive and finite.
template <ActivationKind Kind>
SB_EITHER_SIDE float activate(const Activation& activation, float x) {
  if constexpr (Kind == ActivationKind::relu) {
    return activation_steps::at_least(x, 0);
  } else if constexpr (Kind == ActivationKind::gelu || Kind == ActivationKind::geglu) {
    return activation_steps::gelu(x);
  } else if constexpr (Kind == ActivationKind::gelu_tanh || Kind == ActivationKind::geglu_tanh) {
    return activation_steps::gelu_tanh(x);
  } else if constexpr (Kind == ActivationKind::silu || Kind == ActivationKind::swiglu) {
    return activation_steps::silu(x, activation.slope);
  } else if constexpr (Kind == ActivationKind::sigmoid) {
    return activation_steps::sigmoid(x, activation.slope);
  } else if constexpr (Kind == ActivationKind::softcap) {
    return activation_steps::softcap(x, activation.limit);
  } else {
    return x;
  }
}

template <ActivationKind Kind>
SB_EITHER_SIDE float activate(const Activation& activation, float gate, float up) {
  using activation_steps::at_least;
  using activation_steps::at_most;
  const float limit = activation.limit > 0 ? activation.limit : float_of(0x7F800000);
  return activate<Kind>(activation, at_most(gate, limit)) *
         (at_least(at_most(up, limit), -limit) + activation.up_offset);
}

}  // namespace samebits
