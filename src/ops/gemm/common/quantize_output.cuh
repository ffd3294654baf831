// Quantizes a warp's 16 rows of outputs where they are, by `quantize`'s rules. A row lies in four lanes.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/shared.cuh"
#include "ops/gemm/spec.h"
#include "ops/quantize/gpu/store_scale.cuh"

namespace samebits::ops::gemm {

constexpr bool has_given_scale(Format format) { return format == Format::fp8_tensor || format == Format::nvfp4; }

SB_INLINE float given_scale(const OutScales& scales) { return scales.given != nullptr ? *scales.given : scales.value; }

/// The consecutive warps that hold one block of a row between them.
template <int Warps>
struct BlockSharers {
  int warp;
  u32 maxima;  // shared memory, with a word for each warp and row
  int row;     // the thread's
  int rows;    // of the tile

  [[nodiscard]] SB_INLINE bool leads() const { return warp % Warps == 0; }

  /// All of their threads call it together, once for each row.
  [[nodiscard]] SB_INLINE u32 largest(u32 amax) const {
    if constexpr (Warps > 1) {
      const u32 words = maxima + 4 * (warp / Warps * rows + row) * Warps;
      if (core::lane_index() % 4 == 0) ptx::store_f32(words + 4 * (warp % Warps), __uint_as_float(amax));
      ptx::named_barrier_sync(1 + warp / Warps, Warps * core::warp_threads);
#pragma unroll
      for (int i = 0; i < Warps; ++i) amax = greater(amax, ptx::load_u32(words + 4 * i));
    }
    return amax;
  }
};

/// Brings the thread's upper (`half` = 0) or lower row to the range of `Element`, and stores its block scales from
/// `first_scale` on. Only the first `columns` are part of the output.
template <Format F, DType Element, int Count, int Warps>
SB_INLINE void quantize_row(float (&outputs)[Count], int half, const OutScales& scales, i64 first_scale, int columns,
                            BlockSharers<Warps> sharers) {
  const float given = has_given_scale(F) ? given_scale(scales) : 1.0F;
  const auto value = [&](int i) -> float& { return outputs[i / 2 * 4 + 2 * half + i % 2]; };
  if constexpr (F == Format::fp8_tensor) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) value(i) = quantize::rescaled(value(i), given, Element);
  } else {
    constexpr int own = block_length(F) / Warps / 4;  // of a block's values
    const int member = core::lane_index() % 4;
#pragma unroll
    for (int block = 0; block < Count / 2 / own; ++block) {
      u32 amax = 0;
#pragma unroll
      for (int i = block * own; i < (block + 1) * own; ++i) {
        if (i / 2 * 8 + i % 2 < columns - 2 * member) amax = greater(amax, quantize::amax_term(F, bits_of(value(i))));
      }
      amax = greater(amax, __shfl_xor_sync(core::all_lanes, amax, 1));
      amax = sharers.largest(greater(amax, __shfl_xor_sync(core::all_lanes, amax, 2)));
      const float scale = quantize::block_scale(F, Element, amax, given);
      if (sharers.leads() && member == block % 4 && block * block_length(F) < columns) {
        quantize::store_scale<scale_type(F)>(scales.blocks.data, first_scale + block * scales.blocks.stride[3], scale);
      }
      const float reciprocal = quantize::reciprocal_of(F, scale, given);
#pragma unroll
      for (int i = block * own; i < (block + 1) * own; ++i) value(i) *= reciprocal;
    }
  }
}

}  // namespace samebits::ops::gemm
