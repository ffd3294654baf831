// The two kinds of matrix product in a sweep. Each is one group of wgmmas.
#pragma once

#include "device/core/tile.cuh"
#include "ops/attention_backward/common/softmax.cuh"

namespace samebits::ops::attention_backward::sm90 {

/// Starts sums = resident · streamedᵀ, which is S or dP.
///
/// The resident rows must stay in shared memory. If a loop holds them in registers, ptxas also gives those registers to
/// any `Factors` of the same shape, and the results are wrong.
template <core::TileShape Resident, core::TileShape Tile>
SB_INLINE void start_product(float (&sums)[Tile.rows / 2], core::SharedTile<Resident> resident,
                             core::SharedTile<Tile> streamed) {
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Tile.row_bytes() / core::mma_step_bytes; ++step) {
    ptx::wgmma<Tile.dtype, Tile.dtype>(sums, resident.k_major(step), streamed.k_major(step), step > 0);
  }
  ptx::wgmma_commit();
}

/// Starts gradient += factors · streamed.
template <core::TileShape Tile>
SB_INLINE void start_gradient(float (&gradient)[Tile.columns / 2], Factors<Tile.dtype, Tile.rows>& factors,
                              core::SharedTile<Tile> streamed) {
#pragma unroll
  for (auto& words : factors.words) ptx::fence_operands(words);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Tile.rows / 16; ++step) {
    ptx::wgmma<Tile.dtype, Tile.dtype, true>(gradient, factors.words[step], streamed.mn_major(step), true);
  }
  ptx::wgmma_commit();
}

}  // namespace samebits::ops::attention_backward::sm90
