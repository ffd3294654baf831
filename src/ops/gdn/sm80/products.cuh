// A warp's products on mma.sync. Each sum takes its steps in rising order, as it does on Hopper.
//
// The left side of a product is in registers. The right side is an *operand*, a function of `(block, step)`. It returns
// the `block`-th 16 rows of a matrix, by the `step`-th 16 of the columns that the sum runs over.
#pragma once

#include "device/core/sm80/tile.cuh"
#include "ops/gdn/common/fragments.cuh"

namespace samebits::ops::gdn::sm80 {

template <DType Type>
struct Products {
  using Block = Fragments<Type, 1>;

  /// A tile as an operand.
  template <core::TileShape Shape>
  static SB_INLINE auto rows_of(core::sm80::Tile<Shape> tile) {
    return [=](int block, int step) {
      Block words;
      tile.load_right(words.words[0], 16 * block, step);
      return words;
    };
  }

  /// Its transpose, from the `first` block on.
  template <core::TileShape Shape>
  static SB_INLINE auto columns_of(core::sm80::Tile<Shape> tile, int first = 0) {
    return [=](int block, int step) {
      Block words;
      tile.load_right_transposed(words.words[0], 16 * step, first + block);
      return words;
    };
  }

  /// A block of an operand that lies in a record. Its quarters are whole lines, and the lower two lie `RowPitch` after
  /// the upper two. They go to the registers that `Tile::load_right` uses.
  template <int RowPitch, bool Transposed = false>
  static SB_INLINE Block load_quarters(u32 address) {
    const int lane = core::lane_index();
    const int down = Transposed ? lane / 8 % 2 : lane / 16;
    const int across = Transposed ? lane / 16 : lane / 8 % 2;
    const u32 own = address + (down * RowPitch + across * Record::quarter_bytes + lane % 8 * 16);
    u32 words[4];
    Transposed ? ptx::ldmatrix_trans(own, words) : ptx::ldmatrix(own, words);
    return {{{words[0], words[2], words[1], words[3]}}};
  }

  /// The warp's rows of a tile, or of its transpose, as a left side.
  template <bool Transposed = false>
  static SB_INLINE Fragments<Type> own_rows(core::sm80::Tile<square> tile, int warp) {
    Fragments<Type> rows;
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      Transposed ? ptx::ldmatrix_trans(tile.address + transposed_part(warp, step), rows.words[step])
                 : tile.load(rows.words[step], warp * core::warp_rows, step);
    }
    return rows;
  }

  /// sums += a · bᵀ, where `a` has the steps from `first` on.
  template <int Count, int Steps, class Operand>
  static SB_INLINE void add(float (&sums)[Count], const Fragments<Type, Steps>& a, Operand b, int first = 0) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
#pragma unroll
      for (int block = 0; block < Count / 8; ++block) {
        float own[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) own[i] = sums[8 * block + i];
        ptx::mma<Type>(own, a.words[step], b(block, first + step).words[0]);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[8 * block + i] = own[i];
      }
    }
  }
};

}  // namespace samebits::ops::gdn::sm80
