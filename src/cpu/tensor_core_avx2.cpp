// The tensor-core step for eight columns at once. It covers finite terms far from FP32's limits, where a product is
// exact in FP32 and a truncated term is an int32. Any other block goes to `tensor_core_step`.
#include <immintrin.h>

#include "cpu/formats.h"
#include "cpu/tensor_core.h"

namespace samebits::cpu {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Ints = int __attribute__((vector_size(32)));
using Words = u32 __attribute__((vector_size(32)));
using Shorts = short __attribute__((vector_size(32)));

constexpr int lanes = 8;
constexpr int slice = 2 * lanes;  // the elements that one vector of codes holds

// An operand's exponent is stored with an offset, and a zero's as 0. The sum of two then tells the kind of product.
constexpr short exponent_offset = 1024;
constexpr short not_finite = 8 * exponent_offset;
constexpr int product_offset = 2 * exponent_offset;
constexpr int zero_product = exponent_offset + 128;  // or less

// Between these alignments a product that underflows truncates to 0 anyway, and nothing overflows.
constexpr int least_alignment = -100;
constexpr int greatest_alignment = 120;

template <class To, class From>
To as(From bits) {
  return __builtin_bit_cast(To, bits);
}

template <class Lanes>
Lanes max(Lanes a, Lanes b) {
  return a > b ? a : b;
}

Ints to_ints(Floats x) { return as<Ints>(_mm256_cvttps_epi32(x)); }
Floats powers_of_two(Ints exponents) { return as<Floats>((exponents + 127) << 23); }

/// Each lane holds two elements that are neighbours along K.
struct Pairs {
  Floats first;
  Floats second;
  Ints exponents;  // two 16-bit halves
};

/// A slice's codes, each at the top of 16 bits.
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
Pairs decode_pairs(__m256i codes) {
  constexpr Encoding format = encoding_of(type);
  constexpr short largest = format.largest << (is_fp8(type) ? 8 : 0);
  constexpr short rebias = exponent_offset - format.bias();
  const Shorts magnitudes = as<Shorts>(codes) & 0x7FFF;
  const Shorts normal = max(magnitudes >> (15 - format.exponent_bits), Shorts{} + 1) + rebias;
  const Shorts finite = as<Shorts>(_mm256_sign_epi16(as<__m256i>(normal), as<__m256i>(magnitudes)));
  const Ints exponents = as<Ints>(finite | ((magnitudes > largest) & not_finite));

  if constexpr (type == DType::bf16) {
    return {as<Floats>(as<Words>(codes) << 16), as<Floats>(as<Words>(codes) & 0xFFFF0000), exponents};
  } else {
    // E5M2 is the top of an FP16. So is E4M3 over 2^8, once its exponent has a fifth bit.
    constexpr float scale = type == DType::e4m3 ? 256 : 1;
    Shorts halves = as<Shorts>(codes);
    if constexpr (type == DType::e4m3) halves = (halves >> 1) & short{~0x4000};
    halves = __builtin_shufflevector(halves, halves, 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(as<__m256i>(halves))) * scale,
            _mm256_cvtph_ps(_mm256_extracti128_si256(as<__m256i>(halves), 1)) * scale, exponents};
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

/// One block of a row of `a`: the lanes run along K.
template <TensorCore core>
struct RowBlock {
  Pairs slices[core.block / slice];

  template <DType type>
  void read(const u8* data) {
    constexpr i64 slice_bytes = slice * size_of(type);
    for (int s = 0; s < core.block / slice; ++s)
      slices[s] = decode_pairs<type>(load_codes<type>(data + s * slice_bytes));
  }
};

/// One block of eight rows of `b`, which are columns of the result: a lane for each.
template <TensorCore core>
struct ColumnBlock {
  Pairs pairs[core.block / 2];

  template <DType type>
  void read(const u8* data, i64 row_bytes) {
    constexpr i64 slice_bytes = slice * size_of(type);
    for (int s = 0; s < core.block / slice; ++s) {
      __m256i codes[lanes];
      for (int j = 0; j < lanes; ++j) codes[j] = load_codes<type>(data + j * row_bytes + s * slice_bytes);
      transpose(codes);
      for (int p = 0; p < lanes; ++p) pairs[s * lanes + p] = decode_pairs<type>(codes[p]);
    }
  }
};

/// The largest exponent among the products and the accumulator, plus `product_offset`.
template <TensorCore core>
Ints largest_exponent(const RowBlock<core>& a, const ColumnBlock<core>& b, Floats accumulators) {
  Shorts halves = {};
#pragma GCC unroll 16
  for (int p = 0; p < core.block / 2; ++p) {
    const Ints of_a = Ints{} + a.slices[p / lanes].exponents[p % lanes];
    halves = max(halves, as<Shorts>(of_a) + as<Shorts>(b.pairs[p].exponents));
  }
  const Ints of_products = max(as<Ints>(halves) >> 16, as<Ints>(halves) & 0xFFFF);
  const Ints of_accumulators = (as<Ints>(accumulators) >> 23 & 0xFF) + (product_offset - 127);
  return max(of_products, of_accumulators & (accumulators != 0));
}

/// Toward zero, to `bits` fraction bits.
template <int bits>
Floats truncate(Ints sums) {
  // The conversion rounds to nearest. Where that went away from zero, the float before it is the one.
  const Floats nearest = __builtin_convertvector(sums, Floats);
  if constexpr (bits < 23) return as<Floats>(as<Ints>(nearest) & -(1 << (23 - bits)));  // such sums convert exactly
  const __m256i excess = _mm256_sub_epi32(as<__m256i>(to_ints(nearest)), as<__m256i>(sums));
  return as<Floats>(as<Ints>(nearest) + (as<Ints>(_mm256_sign_epi32(excess, as<__m256i>(sums))) > 0));
}

/// Steps the lanes that it covers. Returns a bit for each other lane, which keeps its value.
template <TensorCore core>
int step(const RowBlock<core>& a, const ColumnBlock<core>& b, float* sums) {
  const Floats accumulators = _mm256_loadu_ps(sums);
  const Ints largest = largest_exponent(a, b, accumulators);
  const Ints wanted = largest - product_offset;
  const Ints above = max(wanted, Ints{} + least_alignment);
  const Ints alignment = above < greatest_alignment ? above : greatest_alignment;
  const Floats scale = powers_of_two(core.term_bits - alignment);

  // Each half of the terms fits an int32. Both together may not.
  auto first = as<Words>(to_ints(accumulators * scale));
  Words second = {};
#pragma GCC unroll 16
  for (int p = 0; p < core.block / 2; ++p) {
    const Pairs& of_a = a.slices[p / lanes];
    first += as<Words>(to_ints(of_a.first[p % lanes] * b.pairs[p].first * scale));
    second += as<Words>(to_ints(of_a.second[p % lanes] * b.pairs[p].second * scale));
  }
  const Words sum = first + second;
  const Floats result = truncate<core.sum_bits>(as<Ints>(sum)) * powers_of_two(alignment - core.term_bits);

  const Ints overflowed = as<Ints>((first ^ sum) & (second ^ sum));
  const auto left = as<Floats>(overflowed | ((alignment != wanted) & (largest > zero_product)));  // in the sign bits
  _mm256_storeu_ps(sums, _mm256_blendv_ps(result, accumulators, left));
  return _mm256_movemask_ps(left);
}

template <TensorCore core, DType a_type, DType b_type>
[[gnu::flatten]] void multiply_add_as(const Panel& a, const Panel& b, int depth, Accumulators& sums) {
  constexpr i64 size = size_of(a_type);
  for (i64 byte = 0; byte < depth * size; byte += core.block * size) {
    ColumnBlock<core> columns[panel_rows / lanes];
    for (int j = 0; j < b.rows; j += lanes) {
      columns[j / lanes].template read<b_type>(b.data + j * b.row_bytes + byte, b.row_bytes);
    }
    for (int i = 0; i < a.rows; ++i) {
      const u8* a_block = a.data + i * a.row_bytes + byte;
      RowBlock<core> row;
      row.template read<a_type>(a_block);
      for (int j = 0; j < b.rows; j += lanes) {
        for (int left = step(row, columns[j / lanes], &sums[i][j]); left != 0; left &= left - 1) {
          const int column = j + __builtin_ctz(left);
          const u8* b_block = b.data + column * b.row_bytes + byte;
          sums[i][column] = tensor_core_step(sums[i][column], a_block, a_type, b_block, b_type);
        }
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
