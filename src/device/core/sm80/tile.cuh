// Tiles in shared memory for the portable kernels. cp.async fills them, and ldmatrix reads them as `ptx::mma` wants.
#pragma once

#include "device/core/layout.h"
#include "device/core/roles.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/shared.cuh"

namespace samebits::core::sm80 {

/// A tile with the layout that `TileShape` describes. A *block* of it is 16 rows by one step, which is 32 bytes.
template <TileShape Shape>
struct Tile {
  u32 address;  // aligned to 128
  /// The addresses that follow from it are kept in registers across loops, unless it is read anew (`ptx/fresh.cuh`).
  int lane = lane_index();

  [[nodiscard]] SB_INLINE u32 at(int row, int byte) const { return address + offset_in<Shape>(row, byte); }

  /// Calls `visit(to, row, byte)` for this thread's share of the tile's 16-byte chunks. `Threads` threads take part,
  /// and neighbours take neighbouring chunks of a row. A thread meets the same rows in each panel.
  template <int Threads, class Visit>
  SB_INLINE void for_each_chunk(int thread, Visit visit) const {
    constexpr int per_row = width / 16;
    constexpr int rows_at_once = Threads / per_row;
    static_assert(Threads % per_row == 0 && rows_at_once * width % 128 == 0);
    const int row = static_cast<int>(static_cast<u32>(thread) / per_row);
    const int byte = static_cast<int>(static_cast<u32>(thread) % per_row * 16);
    const u32 own = at(row, byte);
#pragma unroll
    for (int first = 0; first < rows; first += rows_at_once) {
      if (first + rows_at_once > rows && first + row >= rows) break;
      // The swizzle repeats after 8 rows.
      const u32 to = rows_at_once % 8 == 0 ? own + first * width : at(first + row, byte);
#pragma unroll
      for (int panel = 0; panel < Shape.panels(); ++panel) {
        visit(to + panel * Shape.panel_bytes(), first + row, panel * width + byte);
      }
    }
  }

  /// The block from `row` on, a multiple of 8, as the left operand of `ptx::mma`, where the tile's columns run along K.
  SB_INLINE void load(u32 (&words)[4], int row, int step) const {
    ptx::ldmatrix(block(lane % 16, lane / 16, row, step), words);
  }

  /// That block transposed, for a tile of a 16-bit type whose rows run along K.
  SB_INLINE void load_transposed(u32 (&words)[4], int row, int step) const {
    ptx::ldmatrix_trans(block(lane / 16 * 8 + lane % 8, lane / 8 % 2, row, step), words);
  }

  // The same words for the right operand. The instruction wants words 0 and 2, and 1 and 3, in neighbouring registers.
  // These two load them there, which saves three moves for each block.

  SB_INLINE void load_right(u32 (&words)[4], int row, int step) const {
    ptx::ldmatrix(block(lane / 16 * 8 + lane % 8, lane / 8 % 2, row, step), words);
    swap_middle(words);
  }

  SB_INLINE void load_right_transposed(u32 (&words)[4], int row, int step) const {
    ptx::ldmatrix_trans(block(lane % 16, lane / 16, row, step), words);
    swap_middle(words);
  }

  /// The reverse of `load`.
  SB_INLINE void store(const u32 (&words)[4], int row, int step) const {
    const u32 own = block(lane / 4, 0, row, step) + lane % 4 * 4;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      ptx::store_u32((own ^ quarter / 2 * 16) + quarter % 2 * 8 * width, words[quarter]);
    }
  }

 private:
  static constexpr int rows = Shape.rows;
  static constexpr int width = Shape.panel_row_bytes();
  static_assert(width >= mma_step_bytes);

  static SB_INLINE void swap_middle(u32 (&words)[4]) {
    const u32 second = words[1];
    words[1] = words[2];
    words[2] = second;
  }

  /// The address of a lane's row and chunk in a block. All that follows the lane is the same for every block.
  [[nodiscard]] SB_INLINE u32 block(int own_row, int own_chunk, int row, int step) const {
    const u32 byte = step * mma_step_bytes;
    const u32 own = offset_in<Shape>(own_row, 16 * own_chunk);
    return address + (own ^ byte % width) + byte / width * Shape.panel_bytes() + row * width;
  }
};

}  // namespace samebits::core::sm80
