// Dequantizes pairs of elements to pairs of 16-bit values, in registers.
#pragma once

#include "common/blocks.h"
#include "device/core/layout.h"
#include "device/ptx/convert.cuh"
#include "device/ptx/pairs.cuh"
#include "device/ptx/shared.cuh"
#include "ops/gemm/spec.h"

namespace samebits::ops::gemm {

/// Widens the two E2M1 elements of `byte` exactly. Their magnitudes go to the low end of the exponent, where the
/// format's one subnormal lines up too, and a factor that carries the sign brings them back. Each multiplication of
/// integers makes two shifted copies of the byte, one for each half.
template <DType To>
SB_INLINE u32 widen_e2m1_pair(u32 byte) {
  constexpr int place = To == DType::bf16 ? 6 : 9;
  constexpr u32 factor = To == DType::bf16 ? 0x7E807E80 : 0x74007400;  // 2^126, 2^14
  const u32 magnitudes = byte * (0x1001 << place) & 0x70007 << place;
  return ptx::multiply_pairs<To>(magnitudes, ptx::masked_or(byte * 0x1001000, 0x80008000, factor));
}

/// Dequantizes elements of the type `From` under the block scales of `F`, rounding once.
template <DType From, Format F, DType To>
struct Dequantizer {
  /// Only BF16 holds every E8M0 scale.
  static constexpr DType working = scale_type(F) == DType::e8m0 ? DType::bf16 : To;

  /// The two one-byte scales in the low or the high half of `codes`, as a pair.
  static SB_INLINE u32 scales(u32 codes, int half) {
    if constexpr (F == Format::nvfp4) {
      return ptx::widen_pair<DType::e4m3, working>(codes >> 16 * half);
    } else {
      // Code 0 is a subnormal. Code 255 lands on infinity, which the product with 0 turns into NaN.
      const u32 powers = __vmaxu2(__byte_perm(codes, 0, half == 0 ? 0x4140 : 0x4342) << 7, 0x00400040);
      return ptx::fma_pairs<working>(powers, 0, powers);
    }
  }

  /// `elements` holds two, and nothing else.
  static SB_INLINE u32 widen(u32 elements) {
    if constexpr (From == DType::e2m1x2) {
      return widen_e2m1_pair<working>(elements);
    } else {
      return ptx::widen_pair<From, working>(elements);
    }
  }

  /// Multiplies what `widen` gave by the low or the high `half` of the pair `scales`.
  static SB_INLINE u32 scale(u32 values, u32 scales, int half) {
    if constexpr (scales_elements(F)) values = ptx::multiply_pairs<working>(values, ptx::broadcast_half(scales, half));
    if constexpr (working == To) return values;
    return ptx::pack_pair<To>(ptx::widen<working>(values), ptx::widen<working>(values >> 16));
  }
};

inline constexpr int step_k = 16;

/// Dequantizes one step of a row, between tiles in shared memory, under the low scale of the pair `scales`.
template <class Of, core::TileShape Loaded, core::TileShape Dequantized>
SB_INLINE void dequantize_step(u32 loaded, u32 dequantized, int row, int step, u32 scales) {
  u32 words[4];
  const u32 from = loaded + core::offset_in<Loaded>(row, step * step_k / values_in(Loaded.dtype));
  values_in(Loaded.dtype) == 2 ? ptx::load_u32x2(from, words) : ptx::load_u32x4(from, words);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 values[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 pair = values_in(Loaded.dtype) == 2 ? __byte_perm(words[half], 0, 0x4440 + j)
                                                    : words[2 * half + j / 2] >> j % 2 * 16 & 0xFFFF;
      values[j] = Of::scale(Of::widen(pair), scales, 0);
    }
    ptx::store_u32x4(dequantized + core::offset_in<Dequantized>(row, 2 * step_k * step + 16 * half), values);
  }
}

}  // namespace samebits::ops::gemm
