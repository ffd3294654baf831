// Dequantizes `a` within its stage, since under swap-AB it is the operand that wgmma reads from shared memory.
#pragma once

#include "ops/gemm/sm90/dequantize_b.cuh"

namespace samebits::ops::gemm::sm90 {

/// All consumer threads call it together, and each takes a stretch of a row. The stage is the tile's `block`-th.
template <Config C>
SB_INLINE void dequantize_a(const Params& p, const Tile& tile, const Stages<C>& stages, int block, int thread) {
  using Of = Dequantizer<C.a, C.a_blocks, C.mma_type()>;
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
    dequantize_step<Of, C.a_load(), C.a_tile()>(stages.loaded_a().address, stages.a().address, row, step, scales);
  }
  ptx::fence_async_proxy();
}

}  // namespace samebits::ops::gemm::sm90
