// What the GEMM's back ends must agree on. docs/numerics.md gives the whole order of arithmetic.
#pragma once

#include "common/base.h"

namespace samebits::ops::gemm {

/// Partial sums are *promoted*, or added to an FP32 total, after this much of K. FP32 block scales apply then.
inline constexpr int promotion_k = 128;

/// The matrices of one merged product.
inline constexpr int max_merged = 3;

/// Scales that multiply the whole sum, as (alpha × a's) × b's: a tensor's, a row's, or NVFP4's global one.
struct SumScales {
  const float* data = nullptr;  // null: 1
  i64 stride[3] = {};           // along the two batch axes and the rows

  [[nodiscard]] constexpr bool vary() const { return stride[0] != 0 || stride[1] != 0 || stride[2] != 0; }
  [[nodiscard]] constexpr float of_row(i64 outer, i64 inner, i64 row) const {
    return data != nullptr ? data[outer * stride[0] + inner * stride[1] + row * stride[2]] : 1.0F;
  }
};

/// Scales of blocks along K. FP32 ones multiply a partial sum, as fma(partial, a's × b's, sum). One-byte ones multiply
/// the elements, which are then rounded to 16 bits.
struct BlockScales {
  const void* data = nullptr;
  i64 stride[4] = {};  // in elements, along the two batch axes, the rows or blocks of rows, and the blocks of K
  int rows_log2 = 0;   // 7 where 128 rows share a scale
  Format format = Format::plain;  // or fp8_1x128, fp8_128x128, mxfp8, mxfp4, nvfp4

  /// The offset of the row's first scale, in elements.
  [[nodiscard]] constexpr i64 offset(i64 outer, i64 inner, i64 row) const {
    return outer * stride[0] + inner * stride[1] + (row >> rows_log2) * stride[2];
  }

  /// The low bits of the address of the row's first one-byte scale.
  [[nodiscard]] constexpr u32 address_bits(i64 outer, i64 inner, i64 row) const {
    return static_cast<u32>(__builtin_bit_cast(u64, data) + offset(outer, inner, row));
  }
};

constexpr bool scales_partial_sums(Format format) {
  return format == Format::fp8_1x128 || format == Format::fp8_128x128;
}

constexpr bool scales_elements(Format format) { return format == Format::mxfp8 || is_fp4(format); }

/// Whether the operands are dequantized to `dequantized_type` first, and not multiplied as they are.
constexpr bool needs_dequantizing(DType a, Format a_blocks, DType b, Format b_blocks) {
  return is_16_bit(a) != is_16_bit(b) || scales_elements(a_blocks) || scales_elements(b_blocks);
}

constexpr DType dequantized_type(DType a) { return a == DType::f16 ? DType::f16 : DType::bf16; }

/// A term for each row of `b`. Under groups, each matrix may have its own.
struct Bias {
  Vector columns;
  i64 group_stride = 0;  // in elements
};

/// How the output is quantized: as `quantize` would the FP32 result.
struct OutScales {
  Format format = Format::plain;  // or fp8_tensor, fp8_1x128, mxfp8, mxfp4, nvfp4
  View4 blocks = {};              // [outer batch, inner batch, M, blocks of N], any strides
  // The scale of fp8_tensor, or NVFP4's global one: `*given`, or `value` if that is null. It is copied to `*used`.
  const float* given = nullptr;
  float value = 1.0F;
  float* used = nullptr;
};

/// Rows `offsets[g]` up to `offsets[g + 1]` of `a` meet matrix g of `b`. Each offset is held to [0, M], and a group
/// that would end before it starts is empty.
struct Groups {
  Vector offsets;
  int count = 0;
  bool zero_rest = true;  // the rows before the first offset and from the last one on get +0; else they are left alone
  bool cut_k = false;     // instead the offsets count along K, and group g gives matrix g of the output

  [[nodiscard]] constexpr i64 offset(int i, i64 extent) const {
    return clamped<i64>(offsets.index_at(i * offsets.stride), 0, extent);
  }
};

}  // namespace samebits::ops::gemm
