// The two kinds of matrix product in a sweep. Each is one group of wgmmas.
#pragma once

#include "device/core/tile.cuh"
#include "device/ptx/convert.cuh"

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

/// A tile of P or dS, rounded and laid out as the left operand of a product.
template <DType Type, int Columns>
class Factors {
 public:
  /// `value(i)` is the factor in the place of the thread's sum `i`.
  SB_INLINE void set(auto value) {
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 2) words_[i / 8][i / 2 % 4] = ptx::pack_pair<Type>(value(i), value(i + 1));
  }

  /// Starts gradient += factors · streamed.
  template <core::TileShape Tile>
  SB_INLINE void start_gradient(float (&gradient)[Tile.columns / 2], core::SharedTile<Tile> streamed) {
#pragma unroll
    for (auto& words : words_) ptx::fence_operands(words);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Columns / 16; ++step) {
      ptx::wgmma<Type, Type, true>(gradient, words_[step], streamed.mn_major(step), true);
    }
    ptx::wgmma_commit();
  }

 private:
  u32 words_[Columns / 16][4];
};

}  // namespace samebits::ops::attention_backward::sm90
