// What an H100's tensor cores compute, bit for bit.
#pragma once

#include "common/base.h"

namespace samebits::cpu {

/// One step adds a block of exact products to an FP32 accumulator:
///
/// 1. A product's exponent is the sum of its operands', not renormalized. Let e be the largest among the products and
///    the accumulator. A subnormal counts with its format's least normal exponent, and a zero doesn't count.
/// 2. Every term is truncated toward zero to a multiple of 2^(e − term_bits), and the terms are added exactly.
/// 3. The sum is truncated toward zero to `sum_bits` fraction bits.
struct TensorCore {
  int block;
  int term_bits;
  int sum_bits;
};

inline constexpr TensorCore core_16_bit = {.block = 16, .term_bits = 25, .sum_bits = 23};
inline constexpr TensorCore core_fp8 = {.block = 32, .term_bits = 13, .sum_bits = 13};
inline constexpr i64 block_bytes = 32;  // of either

/// One step, on a block of elements at `a` and one at `b`. This is the specification, special values included.
float tensor_core_step(float accumulator, const u8* a, DType a_type, const u8* b, DType b_type);

inline constexpr int panel_rows = 32;
inline constexpr int panel_depth = 128;

/// Up to `panel_rows` dense rows of elements.
struct Panel {
  const u8* data;
  i64 row_bytes;
  DType dtype;
  int rows;
};

using Accumulators = float[panel_rows][panel_rows];

/// Steps `sums[i][j]` along row i of `a` and row j of `b`. `depth` is in whole blocks, and at most `panel_depth`.
/// `b` has all of its `panel_rows`.
void multiply_add(const Panel& a, const Panel& b, int depth, Accumulators& sums);

/// The two routes that `multiply_add` chooses from. They return the same bits.
void multiply_add_portable(const Panel& a, const Panel& b, int depth, Accumulators& sums);
void multiply_add_avx2(const Panel& a, const Panel& b, int depth, Accumulators& sums);

}  // namespace samebits::cpu
