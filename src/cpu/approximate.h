// What an H100's special-function unit computes, bit for bit, for every input: the instructions of
// device/ptx/approximate.cuh, and `rsqrtf`.
//
// The leading bits of an input's fraction choose a piece, and the next 17 are the x of its quadratic. The sum is exact,
// and is truncated to FP32. Oberman and Siu describe such a unit in "A High-Performance Area-Efficient Multifunction
// Interpolator" (ARITH 2005).
#pragma once

#include "common/e8m0.h"
#include "cpu/approximate_tables.h"

namespace samebits::cpu::approximate {
namespace steps {

inline constexpr u32 sign_bit = 0x80000000;
inline constexpr u32 infinity = 0x7F800000;
inline constexpr u32 nan = 0x7FFFFFFF;
inline constexpr u32 least_normal = 0x00800000;
inline constexpr u32 fraction_mask = least_normal - 1;
inline constexpr int x_bits = 17;

/// x² / 2^19, without the partial products that are worth less than 1.
constexpr u32 truncated_square(u32 x) {
  u32 square = 0;
  for (int j = 10; j < x_bits; ++j) square += (x >> j & 1) * ((x % (1U << j) >> (18 - j)) + (1U << (2 * j - 19)));
  return square;
}

/// `truncated_square` in two look-ups. Given x's top 7 bits, it is linear in the next 8, and the last 2 don't count.
struct Squares {
  u16 upper[1 << 11] = {};
  u8 lower[1 << 7][1 << 4] = {};

  constexpr Squares() {
    for (u32 i = 0; i < 1 << 11; ++i) {
      upper[i] = static_cast<u16>(truncated_square(i << 6));
      lower[i / 16][i % 16] = static_cast<u8>(truncated_square(i / 16 << 10 | i % 16 << 2) - upper[i - i % 16]);
    }
  }

  constexpr u32 operator()(u32 x) const { return upper[x >> 6] + lower[x >> 10][x >> 2 & 15]; }
};
inline constexpr Squares square;

/// The sum at a fraction of 23 bits, in one of 2^`piece_bits` pieces.
constexpr i64 interpolate(const Piece* pieces, int piece_bits, u32 fraction) {
  const Piece& piece = pieces[fraction >> (23 - piece_bits)];
  const u32 x = (fraction << piece_bits & fraction_mask) >> (23 - x_bits);
  return piece.c0 + i64{piece.c1} * x + i64{piece.c2} * square(x);
}

/// The bits of a positive sum times 2^`exponent`, truncated. What would be subnormal is 0.
constexpr u32 truncate(i64 sum, int exponent) {
  const u64 wide = __builtin_bit_cast(u64, static_cast<double>(sum));  // which is exact
  const i64 bits = static_cast<i64>(wide >> 29) + i64{exponent - fraction_bits + 127 - 1023} * least_normal;
  return bits < least_normal ? 0 : static_cast<u32>(bits);
}

/// The parts of an input.
struct Input {
  u32 sign;
  u32 magnitude;
  int exponent;
  u32 fraction;

  constexpr explicit Input(float x)
      : sign(bits_of(x) & sign_bit),
        magnitude(bits_of(x) ^ sign),
        exponent(static_cast<int>(magnitude >> 23) - 127),
        fraction(magnitude & fraction_mask) {}
};

}  // namespace steps

constexpr float exp2(float x) {
  using namespace steps;
  const Input in(x);
  if (in.exponent >= 7) return float_of(in.magnitude > infinity ? nan : in.sign != 0 ? 0 : infinity);
  // |x| is cut to 23 fraction bits. Unless that is a whole number, it is negated by its ones' complement.
  int fixed = static_cast<int>((in.fraction | least_normal) << 7 >> lesser(7 - in.exponent, 31));
  if (in.sign != 0) fixed = (fixed & fraction_mask) == 0 ? -fixed : ~fixed;
  return float_of(truncate(interpolate(exp2_pieces, 6, fixed & fraction_mask), fixed >> 23));
}

constexpr float log2(float x) {
  using namespace steps;
  const Input in(x);
  if (in.magnitude < least_normal) return float_of(sign_bit | infinity);
  if (bits_of(x) >= infinity) return float_of(bits_of(x) == infinity ? infinity : nan);
  if (bits_of(x) == bits_of(1)) return 0;
  // The sum with the exponent keeps 36 fraction bits. A negative one's magnitude is its ones' complement.
  constexpr int kept = 36;
  const i64 sum = (i64{in.exponent} << kept) + (interpolate(log2_pieces, 6, in.fraction) >> (fraction_bits - kept));
  return float_of((sum < 0 ? sign_bit : 0) | truncate(sum < 0 ? ~sum : sum, fraction_bits - kept));
}

constexpr float reciprocal(float x) {
  using namespace steps;
  const Input in(x);
  if (in.magnitude < least_normal) return float_of(in.sign | infinity);
  if (in.magnitude >= infinity) return float_of(in.magnitude == infinity ? in.sign : nan);
  return float_of(in.sign | truncate(interpolate(reciprocal_pieces, 7, in.fraction), -in.exponent));
}

constexpr float rsqrt(float x) {
  using namespace steps;
  const Input in(x);
  if (in.magnitude < least_normal) return float_of(in.sign | infinity);
  if (bits_of(x) >= infinity) return float_of(bits_of(x) == infinity ? 0 : nan);
  const int odd = in.exponent & 1;
  const bool exact = odd == 0 && in.fraction == 0;
  const i64 sum = exact ? i64{1} << fraction_bits : interpolate(rsqrt_pieces + i64{64} * odd, 6, in.fraction);
  return float_of(truncate(sum, -(in.exponent >> 1)));
}

constexpr float tanh(float x) {
  using namespace steps;
  // Each binade from 2^−8 to 8 has pieces of its own. Below, the result is x, and above it is ±1.
  constexpr u8 piece_bits[] = {0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3};
  constexpr u8 first_piece[] = {0, 1, 2, 3, 5, 7, 11, 15, 19, 27, 43};
  const Input in(x);
  if (in.exponent < -8) return x;
  if (in.exponent >= 3) return float_of(in.magnitude > infinity ? nan : in.sign | bits_of(1));
  const int binade = in.exponent + 8;
  return float_of(in.sign |
                  truncate(interpolate(tanh_pieces + first_piece[binade], piece_bits[binade], in.fraction), 0));
}

}  // namespace samebits::cpu::approximate
