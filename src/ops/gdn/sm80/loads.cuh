// Copies to shared memory, which all of a block's `Threads` start together.
#pragma once

#include "device/core/sm80/tile.cuh"
#include "device/ptx/fresh.cuh"
#include "ops/gdn/sm80/config.h"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::gdn::sm80 {

using core::sm80::Tile;

/// A chunk's tokens of one head, from `column` on. Rows past the sequence's end are zeros.
template <int Threads = block_threads, core::TileShape Shape>
SB_INLINE void load_tokens(Tile<Shape> tile, const View4& view, const recurrent::TokenTile& chunk, int head,
                           int column = 0) {
  const u8* first = recurrent::at(view, chunk.span.batch, chunk.span.first + chunk.start, head, 2) + i64{2} * column;
  tile.template for_each_chunk<Threads>(ptx::fresh_thread_index(), [&](u32 to, int row, int byte) {
    const u32 token = lesser(row, chunk.length - 1);
    ptx::cp_async_16(to, first + token * (2 * view.stride[1]) + byte, row < chunk.length ? 16 : 0);
  });
}

/// Part of the workspace, as it lies there.
template <int Bytes, int Threads = block_threads>
SB_INLINE void load_bytes(u32 to, const u8* from) {
  static_assert(Bytes % 16 == 0);
  const int own = 16 * ptx::fresh_thread_index();
#pragma unroll
  for (int first = 0; first < Bytes; first += 16 * Threads) {
    if (first + 16 * Threads <= Bytes || first + own < Bytes) ptx::cp_async_16(to + own + first, from + own + first);
  }
}

}  // namespace samebits::ops::gdn::sm80
