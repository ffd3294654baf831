// Decodes a quantized `a` within its stage, where the tensor core reads its second operand.
#pragma once

#include "ops/gemm/sm90_decode_b.cuh"

namespace samebits::ops::gemm {

/// All consumer threads call it together, and each takes a stretch of a row. The stage is the tile's `block`-th.
template <Config C>
SB_INLINE void decode_a(const Params& p, const Tile& tile, const Stages<C>& stages, int block, int thread) {
  using Of = Decoder<C.a, C.a_blocks, C.multiplied()>;
  constexpr int own_steps = C.block_k() / step_k * C.block_m / C.consumer_threads();
  static_assert(C.consumer_threads() % C.block_m == 0 &&
                own_steps * C.consumer_threads() * step_k == C.a_tile().bytes() / 2);
  const int row = thread % C.block_m;
#pragma unroll
  for (int i = 0; i < own_steps; ++i) {
    const int step = thread / C.block_m * own_steps + i;
    u32 scales = 0;
    if constexpr (scales_elements(C.a_blocks)) {
      const u32 start =
          p.a_blocks.address_bits(tile.outer, tile.inner, tile.row + row) + block * C.scales_in_stage(C.a_blocks);
      scales = Of::scales(ptx::load_u8(stages.a_scales(row) + start % 4 + step * step_k / block_length(C.a_blocks)), 0);
    }
    u32 words[4];
    const u32 from = stages.loaded_a().address + C.a_load().offset(row, step * step_k / values_in(C.a));
    values_in(C.a) == 2 ? ptx::load_u32x2(from, words) : ptx::load_u32x4(from, words);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const u32 pair = values_in(C.a) == 2 ? __byte_perm(words[half], 0, 0x4440 + j)
                                             : words[2 * half + j / 2] >> j % 2 * 16 & 0xFFFF;
        values[j] = Of::scale(Of::widen(pair), scales, 0);
      }
      ptx::store_u32x4(stages.a().address + C.a_tile().offset(row, 2 * step_k * step + 16 * half), values);
    }
  }
  ptx::fence_async_proxy();
}

}  // namespace samebits::ops::gemm
