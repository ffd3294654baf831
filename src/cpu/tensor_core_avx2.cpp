// The tensor-core step for a panel's columns at once. It covers finite terms far from FP32's limits, where a product is
// exact in FP32 and a truncated term is an int32. Any other block goes to `tensor_core_step`.
#define SAMEBITS_AVX2_BUILD
#include <immintrin.h>

#include "cpu/formats.h"
#include "cpu/lanes.h"
#include "cpu/tensor_core.h"

namespace samebits::cpu {
namespace {

using Shorts = short __attribute__((vector_size(32)));

constexpr int groups = panel_rows / lanes;
constexpr i64 prefetch_bytes = 192;  // a panel has more rows than the hardware's prefetcher follows

template <DType type>
constexpr i64 element_bytes = size_of(type);

// An operand's exponent is stored with an offset, and a zero's as 0. The sum of two then tells the kind of product.
constexpr short exponent_offset = 1024;
constexpr short not_finite = 8 * exponent_offset;
constexpr int product_offset = 2 * exponent_offset;
constexpr int zero_product = exponent_offset + 128;  // or less

// Between these alignments a product that underflows truncates to 0 anyway, and nothing overflows.
constexpr int least_alignment = -100;
constexpr int greatest_alignment = 120;

Ints to_ints(Floats x) { return as<Ints>(_mm256_cvttps_epi32(x)); }
Floats powers_of_two(Ints exponents) { return as<Floats>((exponents + 127) << 23); }

/// Each lane holds two elements that are neighbours along K.
struct Pairs {
  Floats values[2];
  Ints exponents;  // two 16-bit halves
};

/// Sixteen codes, each at the top of 16 bits.
template <DType type>
__m256i load_codes(const u8* data) {
  if constexpr (is_fp8(type)) {
    return _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(data))), 8);
  } else {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
  }
}

/// The values of infinities and NaN are left undefined.
template <DType type>
Pairs widen_pairs(__m256i codes) {
  constexpr Encoding format = encoding_of(type);
  constexpr short largest = format.largest << (is_fp8(type) ? 8 : 0);
  constexpr short rebias = exponent_offset - format.bias();
  const Shorts magnitudes = as<Shorts>(codes) & 0x7FFF;
  const Shorts normal = max(magnitudes >> (15 - format.exponent_bits), Shorts{} + 1) + rebias;
  const Shorts finite = as<Shorts>(_mm256_sign_epi16(as<__m256i>(normal), as<__m256i>(magnitudes)));
  const Ints exponents = as<Ints>(finite | ((magnitudes > largest) & not_finite));

  if constexpr (type == DType::bf16) {
    return {{as<Floats>(as<Words>(codes) << 16), as<Floats>(as<Words>(codes) & 0xFFFF0000)}, exponents};
  } else {
    // E5M2 is the top of an FP16. So is E4M3 over 2^8, once its exponent has a fifth bit.
    constexpr float scale = type == DType::e4m3 ? 256 : 1;
    Shorts halves = as<Shorts>(codes);
    if constexpr (type == DType::e4m3) halves = (halves >> 1) & short{~0x4000};
    halves = __builtin_shufflevector(halves, halves, 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return {{_mm256_cvtph_ps(_mm256_castsi256_si128(as<__m256i>(halves))) * scale,
             _mm256_cvtph_ps(_mm256_extracti128_si256(as<__m256i>(halves), 1)) * scale},
            exponents};
  }
}

/// Transposes 8 × 8 words.
void transpose(__m256i (&rows)[lanes]) {
  __m256i halves[lanes];
  __m256i words[lanes];
  for (int i = 0; i < 4; ++i) {
    halves[i] = _mm256_inserti128_si256(rows[i], _mm256_castsi256_si128(rows[i + 4]), 1);
    halves[i + 4] = _mm256_permute2x128_si256(rows[i], rows[i + 4], 0x31);
  }
  for (int pair = 0; pair < 4; ++pair) {
    const int i = pair + (pair & 2);
    words[i] = _mm256_unpacklo_epi32(halves[i], halves[i + 2]);
    words[i + 2] = _mm256_unpackhi_epi32(halves[i], halves[i + 2]);
  }
  for (int i = 0; i < lanes; i += 2) {
    rows[i] = _mm256_unpacklo_epi32(words[i], words[i + 1]);
    rows[i + 1] = _mm256_unpackhi_epi32(words[i], words[i + 1]);
  }
}

/// One block of a row of `a`, by pairs.
template <TensorCore core>
struct RowBlock {
  float values[2][core.block / 2];
  int exponents[core.block / 2];

  template <DType type>
  void read(const u8* data) {
    for (i64 p = 0; p < core.block / 2; p += lanes) {
      const Pairs pairs = widen_pairs<type>(load_codes<type>(data + 2 * p * element_bytes<type>));
      __builtin_memcpy(&values[0][p], &pairs.values[0], sizeof(Floats));
      __builtin_memcpy(&values[1][p], &pairs.values[1], sizeof(Floats));
      __builtin_memcpy(&exponents[p], &pairs.exponents, sizeof(Ints));
    }
  }
};

/// One block of every row of `b`, by pairs. Those rows are the result's columns, and each has a lane.
template <TensorCore core>
struct ColumnBlocks {
  Pairs pairs[core.block / 2][groups];

  template <DType type>
  void read(const u8* data, i64 row_bytes) {
    for (i64 j = 0; j < panel_rows; ++j) __builtin_prefetch(data + j * row_bytes + prefetch_bytes);
    for (i64 p = 0; p < core.block / 2; p += lanes) {
      for (i64 g = 0; g < groups; ++g) {
        const u8* corner = data + g * lanes * row_bytes + 2 * p * element_bytes<type>;
        __m256i codes[lanes];
        for (i64 j = 0; j < lanes; ++j) codes[j] = load_codes<type>(corner + j * row_bytes);
        transpose(codes);
        for (i64 i = 0; i < lanes; ++i) pairs[p + i][g] = widen_pairs<type>(codes[i]);
      }
    }
  }
};

/// The largest exponent among the products and the accumulator, plus `product_offset`.
Ints largest_exponent(Shorts of_products, Floats accumulators) {
  const Ints of_accumulators = (as<Ints>(accumulators) >> 23 & 0xFF) + (product_offset - 127);
  return max(max(as<Ints>(of_products) >> 16, as<Ints>(of_products) & 0xFFFF), of_accumulators & (accumulators != 0));
}

/// Toward zero, to `bits` fraction bits.
template <int bits>
Floats truncate(Ints sums) {
  const Floats nearest = __builtin_convertvector(sums, Floats);
  if constexpr (bits < 23) return as<Floats>(as<Ints>(nearest) & -(1 << (23 - bits)));  // such sums convert exactly
  // Where the conversion rounded away from zero, the float before it is the one.
  const __m256i excess = _mm256_sub_epi32(as<__m256i>(to_ints(nearest)), as<__m256i>(sums));
  return as<Floats>(as<Ints>(nearest) + (as<Ints>(_mm256_sign_epi32(excess, as<__m256i>(sums))) > 0));
}

/// Steps the columns that it covers. Returns a bit for each other column, which keeps its value.
///
/// Each stage runs over all groups, whose chains of dependent instructions then overlap. Inlined, it would have its
/// operands hoisted and spilled.
template <TensorCore core>
[[gnu::noinline]] u32 step(const RowBlock<core>& a, const ColumnBlocks<core>& b, float* sums) {
  Shorts exponents[groups] = {};
  for (int p = 0; p < core.block / 2; ++p) {
    const auto of_a = as<Shorts>(Ints{} + a.exponents[p]);
    for (int g = 0; g < groups; ++g) exponents[g] = max(exponents[g], of_a + as<Shorts>(b.pairs[p][g].exponents));
  }

  Ints alignments[groups];
  Ints uncovered[groups];
  Floats scales[groups];
  Words terms[2][groups] = {};  // each half of the terms fits an int32; both together may not
  for (i64 g = 0; g < groups; ++g) {
    const Floats accumulators = _mm256_loadu_ps(sums + g * lanes);
    const Ints largest = largest_exponent(exponents[g], accumulators);
    alignments[g] = min(max(largest - product_offset, Ints{} + least_alignment), Ints{} + greatest_alignment);
    uncovered[g] = (alignments[g] != largest - product_offset) & (largest > zero_product);
    scales[g] = powers_of_two(core.term_bits - alignments[g]);
    terms[0][g] = as<Words>(to_ints(accumulators * scales[g]));
  }

  for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 2
    for (int p = 0; p < core.block / 2; ++p) {
      for (int g = 0; g < groups; ++g) {
        terms[half][g] += as<Words>(to_ints(a.values[half][p] * b.pairs[p][g].values[half] * scales[g]));
      }
    }
  }

  u32 left = 0;
  for (i64 g = 0; g < groups; ++g) {
    const Words sum = terms[0][g] + terms[1][g];
    const auto overflowed = as<Ints>((terms[0][g] ^ sum) & (terms[1][g] ^ sum));
    const auto keep = as<Floats>(overflowed | uncovered[g]);  // in the sign bits
    const Floats result = truncate<core.sum_bits>(as<Ints>(sum)) * powers_of_two(alignments[g] - core.term_bits);
    _mm256_storeu_ps(sums + g * lanes, _mm256_blendv_ps(result, _mm256_loadu_ps(sums + g * lanes), keep));
    left |= static_cast<u32>(_mm256_movemask_ps(keep)) << (g * lanes);
  }
  return left;
}

template <TensorCore core, DType a_type, DType b_type>
[[gnu::flatten]] void multiply_add_as(const Panel& a, const Panel& b, int depth, Accumulators& sums) {
  RowBlock<core> rows[panel_rows];
  ColumnBlocks<core> columns;
  for (i64 byte = 0; byte < depth * element_bytes<a_type>; byte += block_bytes) {
    for (int i = 0; i < a.rows; ++i) rows[i].template read<a_type>(a.data + i * a.row_bytes + byte);
    columns.template read<b_type>(b.data + byte, b.row_bytes);
    for (int i = 0; i < a.rows; ++i) {
      for (u32 left = step(rows[i], columns, sums[i]); left != 0; left &= left - 1) {
        const int j = __builtin_ctz(left);
        sums[i][j] = tensor_core_step(sums[i][j], a.data + i * a.row_bytes + byte, a_type,
                                      b.data + j * b.row_bytes + byte, b_type);
      }
    }
  }
}

}  // namespace

void multiply_add_avx2(const Panel& a, const Panel& b, int depth, Accumulators& sums) {
  using enum DType;
  if (a.dtype == bf16) return multiply_add_as<core_16_bit, bf16, bf16>(a, b, depth, sums);
  if (a.dtype == f16) return multiply_add_as<core_16_bit, f16, f16>(a, b, depth, sums);
  if (a.dtype == e4m3 && b.dtype == e4m3) return multiply_add_as<core_fp8, e4m3, e4m3>(a, b, depth, sums);
  if (a.dtype == e4m3) return multiply_add_as<core_fp8, e4m3, e5m2>(a, b, depth, sums);
  if (b.dtype == e4m3) return multiply_add_as<core_fp8, e5m2, e4m3>(a, b, depth, sums);
  multiply_add_as<core_fp8, e5m2, e5m2>(a, b, depth, sums);
}

}  // namespace samebits::cpu
