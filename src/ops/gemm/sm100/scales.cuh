// Block scales, read from global memory as checkpoints store them.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/gemm/sm100/config.h"

namespace samebits::ops::gemm::sm100 {

/// The block scales of one row. Those past K are 0, as are all of a row past the end, so that padding adds nothing.
template <Format F>
class RowScales {
 public:
  RowScales() = default;

  static SB_INLINE RowScales of_a(const gemm::Params& p, const Tile& tile, int row) {
    return {p.a_blocks, p.a_blocks.offset(tile.outer, tile.inner, tile.row + row), tile.row_end - tile.row - row, p.k};
  }

  /// `column` is one of the tile's sums. The second half of a gated tile's are the up values.
  template <Config C>
  static SB_INLINE RowScales of_b(const gemm::Params& p, const Tile& tile, int column) {
    const BlockScales& scales = (column < C.gemm.out_columns() ? p.b_columns : p.up_columns).blocks;
    const int row = tile.column + column % C.gemm.out_columns();
    return {scales, scales.offset(tile.outer, tile.matrix, row), p.n - row, p.k};
  }

  /// An FP32 scale of this row, or of one further `down` if each has its own.
  [[nodiscard]] SB_INLINE float value(int block, int down = 0) const {
    if (block >= blocks_ || down >= rows_) return 0.0F;
    return reinterpret_cast<const float*>(first_)[down * row_stride_ + block * stride_];
  }

  /// `Count` one-byte scales from `block` on, in a word.
  template <int Count>
  [[nodiscard]] SB_INLINE u32 codes(int block) const {
    const u8* from = first_ + block;
    if (Count == 4 && block + 4 <= blocks_ && reinterpret_cast<u64>(from) % 4 == 0) {
      return *reinterpret_cast<const u32*>(from);
    }
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) word |= (block + i < blocks_ ? u32{from[i]} : 0) << 8 * i;
    return word;
  }

 private:
  SB_INLINE RowScales(const BlockScales& scales, i64 offset, int rows, int k)
      : first_(static_cast<const u8*>(scales.data) + offset * size_of(scale_type(F))),
        row_stride_(scales.stride[2]),
        stride_(scales.stride[3]),
        rows_(rows),
        blocks_(rows > 0 ? ceil_div(k, greater(block_length(F), 1)) : 0) {}

  const u8* first_ = nullptr;
  i64 row_stride_ = 0;
  i64 stride_ = 0;  // 1 for one-byte scales
  int rows_ = 0;    // from this one to the end
  int blocks_ = 0;
};

}  // namespace samebits::ops::gemm::sm100
