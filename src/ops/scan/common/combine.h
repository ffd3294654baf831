// The built-in operators on an accumulator, in IEEE operations alone, for the kernels and the CPU back end.
#pragma once

#include "common/elementary.h"
#include "samebits/scan_op.h"

namespace samebits::ops::scan {

template <class T>
inline constexpr bool is_real = static_cast<T>(0.5) != 0;

template <class T>
inline constexpr T highest = static_cast<T>(~u64{0} >> (64 - 8 * sizeof(T) + (static_cast<T>(-1) < 1 ? 1 : 0)));
template <>
inline constexpr float highest<float> = __builtin_bit_cast(float, 0x7F800000U);
template <>
inline constexpr double highest<double> = __builtin_bit_cast(double, 0x7FF0000000000000UL);

template <class T>
constexpr T identity_of(ScanOp op) {
  if (op == ScanOp::sum || op == ScanOp::prod) return op == ScanOp::prod ? 1 : 0;
  if (op == ScanOp::min) return highest<T>;
  if constexpr (is_real<T>) {
    return -highest<T>;
  } else {
    return static_cast<T>(~highest<T>);
  }
}

template <class T>
constexpr bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

/// log(1 + e^x), for x ≤ 0.
SB_EITHER_SIDE float softplus(float x) { return elementary::log1p(elementary::exp_flushed(x)); }

SB_EITHER_SIDE double fused(double a, double b, double c) {
#ifdef __CUDA_ARCH__
  return __fma_rn(a, b, c);
#else
  return __builtin_fma(a, b, c);
#endif
}

/// Both series stop where the next term is under 2^-56 of the sum.
SB_EITHER_SIDE double softplus(double x) {
  if (x < -708) return 0;
  // The sum rounds x / ln 2 to an integer n, and leaves it in the low bits with an exponent's bias.
  constexpr double shifter = 0x1.8p52 + 1023;
  const double shifted = fused(x, 0x1.71547652B82FEp0, shifter);
  const double n = shifted - shifter;
  const double r = fused(n, -0x1.ABC9E3B39803Fp-56, fused(n, -0x1.62E42FEFA39EFp-1, x));
  double e = 0;
  double factorial = 6227020800;
  for (int k = 13; k >= 0; --k) {
    e = fused(e, r, 1 / factorial);
    factorial /= greater(k, 1);
  }
  e *= __builtin_bit_cast(double, __builtin_bit_cast(u64, shifted) << 52);

  // log(1 + e) = 2 atanh(s), and s is at most 1/3.
  const double s = e / (2 + e);
  double tail = 0;
  for (int k = 33; k >= 3; k -= 2) tail = fused(tail, s * s, 2.0 / k);
  return fused(tail * s, s * s, 2 * s);
}

/// `a` is the earlier. Combining with the identity changes no bit of a value that `combine` has returned, so the back
/// ends may differ in how often they do it.
template <ScanOp Op, class T>
SB_EITHER_SIDE T combine(T a, T b) {
  if constexpr (Op == ScanOp::min) {
    return b < a || is_nan(b) ? b : a;
  } else if constexpr (Op == ScanOp::max) {
    return a < b || is_nan(b) ? b : a;
  } else if constexpr (!is_real<T>) {
    return static_cast<T>(Op == ScanOp::sum ? static_cast<u64>(a) + static_cast<u64>(b)
                                            : static_cast<u64>(a) * static_cast<u64>(b));
  } else if constexpr (Op == ScanOp::logsumexp) {
    const T high = combine<ScanOp::max>(a, b);
    const T low = lesser(a, b);
    return low > -highest<T> && high < highest<T> ? high + softplus(low - high) : high;
  } else {
    return Op == ScanOp::sum ? a + b : a * b;
  }
}

/// Machines differ in the NaN that their arithmetic gives, so every result passes through this.
SB_EITHER_SIDE float canonical(float x) { return is_nan(x) ? float_of(0x7FFFFFFF) : x; }
SB_EITHER_SIDE double canonical(double x) { return is_nan(x) ? __builtin_bit_cast(double, ~u64{0} >> 1) : x; }

}  // namespace samebits::ops::scan
