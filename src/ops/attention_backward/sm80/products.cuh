// The two kinds of matrix product in a sweep, for one warp's 16 resident rows. Each sum takes its steps in ascending
// order, as a group of wgmmas does.
#pragma once

#include "device/core/sm80/tile.cuh"
#include "ops/attention_backward/common/softmax.cuh"

namespace samebits::ops::attention_backward::sm80 {

using core::sm80::Tile;

/// The sums of the 16 columns from `column` on.
SB_INLINE auto& block_of(float* sums, int column) { return *reinterpret_cast<float (*)[8]>(sums + column / 2); }

/// A warp's rows of x or y, in a tile of the block's or in its own registers.
template <core::TileShape Shape, bool IsHeld>
class Resident {
 public:
  /// Where the rows are held, the tile has landed, and is free again afterwards.
  SB_INLINE Resident(Tile<Shape> tile, int first_row) : rows_{tile.address + first_row * Shape.panel_row_bytes()} {
    if constexpr (IsHeld) {
#pragma unroll
      for (int step = 0; step < steps; ++step) rows_.load(words_[step], 0, step);
    }
  }

  /// sums += resident · streamedᵀ, which is S or dP.
  template <core::TileShape Streamed>
  SB_INLINE void multiply(float (&sums)[Streamed.rows / 2], Tile<Streamed> streamed) {
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      if constexpr (!IsHeld) rows_.load(words_[step], 0, step);
#pragma unroll
      for (int row = 0; row < Streamed.rows; row += 16) {
        u32 words[4];
        streamed.load_right(words, row, step);
        ptx::mma<Shape.dtype>(block_of(sums, row), words_[step], words);
      }
    }
  }

 private:
  static constexpr int steps = Shape.row_bytes() / core::mma_step_bytes;

  Tile<Shape> rows_;  // it starts at the warp's first row, since the swizzle repeats after 8
  u32 words_[steps][4];
};

/// gradient += factors · streamed
template <core::TileShape Streamed>
SB_INLINE void add_to_gradient(float* gradient, const Factors<Streamed.dtype, Streamed.rows>& factors,
                               Tile<Streamed> streamed) {
#pragma unroll
  for (int row = 0; row < Streamed.rows; row += 16) {
#pragma unroll
    for (int column = 0; column < Streamed.columns; column += 16) {
      u32 words[4];
      streamed.load_right_transposed(words, row, column / 16);
      ptx::mma<Streamed.dtype>(block_of(gradient, column), factors.words[row / 16], words);
    }
  }
}

}  // namespace samebits::ops::attention_backward::sm80
