// The two kinds of matrix product in a sweep. Each is one group of wgmmas.
#pragma once

#include "device/core/tile.cuh"
#include "device/ptx/convert.cuh"

namespace samebits::ops::attention_backward::sm90 {

/// A warpgroup's 64 resident rows. If they are `Held` in registers, they cost no bandwidth of shared memory.
template <core::TileShape Shape, bool Held>
class Resident {
 public:
  SB_INLINE Resident(core::SharedTile<Shape> tile, int warp)
      : tile_(tile.from_row(warp / core::warpgroup_warps * core::warpgroup_rows)) {
    if constexpr (Held) {
      const u32 lane = core::lane_index();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        const u32 byte = step * core::mma_step_bytes + lane / 16 * 16;
        ptx::ldmatrix(tile.address + core::offset_in<Shape>(warp * core::warp_rows + lane % 16, byte), words_[step]);
      }
    }
  }

  /// Starts sums = resident · streamedᵀ.
  template <core::TileShape Tile>
  SB_INLINE void start_product(float (&sums)[Tile.rows / 2], core::SharedTile<Tile> streamed) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      if constexpr (Held) {
        ptx::wgmma<Shape.dtype, Shape.dtype>(sums, words_[step], streamed.k_major(step), step > 0);
      } else {
        ptx::wgmma<Shape.dtype, Shape.dtype>(sums, tile_.k_major(step), streamed.k_major(step), step > 0);
      }
    }
    ptx::wgmma_commit();
  }

 private:
  static constexpr int steps = Shape.row_bytes() / core::mma_step_bytes;

  core::SharedTile<Shape> tile_;
  u32 words_[Held ? steps : 1][4];
};

/// Rounds `factors`, which are P or dS, and starts gradient += factors · streamed.
template <core::TileShape Tile>
SB_INLINE void start_gradient(float (&gradient)[Tile.columns / 2], const float (&factors)[Tile.rows / 2],
                              core::SharedTile<Tile> streamed) {
  constexpr int steps = Tile.rows / 16;
  u32 words[steps][4];
#pragma unroll
  for (int i = 0; i < 4 * steps; ++i) words[i / 4][i % 4] = ptx::pack_pair<Tile.dtype>(factors[2 * i], factors[2 * i + 1]);
#pragma unroll
  for (auto& each : words) ptx::fence_operands(each);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < steps; ++step) {
    ptx::wgmma<Tile.dtype, Tile.dtype, true>(gradient, words[step], streamed.mn_major(step), true);
  }
  ptx::wgmma_commit();
}

}  // namespace samebits::ops::attention_backward::sm90
