// The copies from global to shared memory, and the order in which tiles come.
#pragma once

#include "device/core/sm80/tile.cuh"
#include "device/ptx/fresh.cuh"
#include "device/ptx/narrow.cuh"
#include "ops/attention_backward/common/tiles.cuh"
#include "ops/attention_backward/sm80/config.h"

namespace samebits::ops::attention_backward::sm80 {

using core::sm80::Tile;

/// The rows of one head of `[B, S, H, D]` that a tile takes.
struct Source {
  int batch;
  int row;
  int head;
  int live_rows;  // those behind them may hold anything, and a weight of 0 would not remove a NaN
};

/// Calls `copy(to, from, row, byte)` for this thread's chunks of the tile.
template <int Threads, core::TileShape Shape>
SB_INLINE void for_each_chunk(Tile<Shape> tile, const View4& view, const Source& source, auto copy) {
  const u8* first = static_cast<const u8*>(view.data) + 2 * offset_of(view, source.batch, source.row, source.head);
  const i64 stride = 2 * view.stride[1];
  tile.template for_each_chunk<Threads>(ptx::fresh_thread_index() % Threads, [&](u32 to, int row, int byte) {
    copy(to, first + row * stride + byte, row, byte);
  });
}

/// Fills the rest of the tile with zeros.
template <int Threads, core::TileShape Shape>
SB_INLINE void copy_padded(Tile<Shape> tile, const View4& view, const Source& source) {
  const int row_bytes = 2 * ptx::narrow(view.shape[3]);
  for_each_chunk<Threads>(tile, view, source, [&](u32 to, const u8* from, int row, int byte) {
    ptx::cp_async_16(to, from, row < source.live_rows ? clamped(row_bytes - byte, 0, 16) : 0);
  });
}

/// Every thread of the block takes part.
template <core::TileShape Shape>
SB_INLINE void copy_resident(Tile<Shape> tile, const View4& view, const Item& item) {
  copy_padded<Config::threads>(tile, view,
                               {item.batch, item.first_row, item.head, item.sequence.queries.end - item.first_row});
}

/// One stage of the streamed x or y. With `StatisticsBytes`, it also has one number for each row.
template <core::TileShape Shape, int StatisticsBytes>
class Stage {
 public:
  SB_INLINE Stage(u32 tiles, u32 statistics, int stage)
      : tile_{tiles + stage * Shape.bytes()}, statistics_(statistics + stage * StatisticsBytes) {}

  [[nodiscard]] SB_INLINE Tile<Shape> tile() const { return tile_; }
  [[nodiscard]] SB_INLINE u32 statistics() const { return statistics_; }

  /// Half of the block takes part.
  SB_INLINE void copy(const Params& p, const View4& view, const float* statistics, const Source& source) const {
    const int thread = ptx::fresh_thread_index() % threads;
    if (source.live_rows >= Shape.rows && view.shape[3] == Shape.columns) {
      for_each_chunk<threads>(tile_, view, source,
                              [](u32 to, const u8* from, int /*row*/, int /*byte*/) { ptx::cp_async_16(to, from); });
    } else {
      copy_padded<threads>(tile_, view, source);
    }
    if (StatisticsBytes > 0 && thread < Shape.rows) {
      const int row = source.row + lesser(thread, source.live_rows - 1);
      ptx::cp_async_4(statistics_ + 4 * statistic_place(thread),
                      statistics + p.statistics.index(source.batch, row, source.head));
    }
  }

 private:
  static constexpr int threads = Config::threads / 2;

  Tile<Shape> tile_;
  u32 statistics_;
};

template <Config C>
struct Stages {
  Stage<C.x_tile(), C.statistics_bytes()> x;
  Stage<C.y_tile(), C.statistics_bytes()> y;

  SB_INLINE Stages(u32 shared, int stage)
      : x(shared + C.shared().x, shared + C.shared().lse, stage),
        y(shared + C.shared().y, shared + C.shared().delta, stage) {}

  /// `head` counts within the item's streamed heads.
  SB_INLINE void copy(const Params& p, const Item& item, int warp, int tile, int head) const {
    const int first = tile * C.tile_rows;
    const Source source = {item.streamed_batch, item.sequence.key_row + first, item.streamed_head + head,
                           item.sequence.keys.end - first};
    warp < core::warpgroup_warps ? x.copy(p, p.x, p.statistics.lse, source)
                                 : y.copy(p, p.y, p.statistics.delta, source);
  }
};

/// Walks an item's tiles in Hopper's order: spans last to first, each for every head in turn, and a span's rows first
/// to last.
template <Config C>
class Cursor {
 public:
  /// There is at least one tile.
  SB_INLINE explicit Cursor(Range tiles) : tiles_(tiles), tile_(first_of_span(tiles.end - 1)) {}

  [[nodiscard]] SB_INLINE bool done() const { return tile_ < 0; }
  [[nodiscard]] SB_INLINE int tile() const { return tile_; }
  [[nodiscard]] SB_INLINE int head() const { return head_; }

  SB_INLINE void advance(int heads) {
    const int first = first_of_span(tile_++);
    if (tile_ < tiles_.end && tile_ % span_tiles != 0) return;
    if (++head_ < heads) {
      tile_ = first;
    } else {
      head_ = 0;
      tile_ = first == tiles_.begin ? -1 : first_of_span(first - 1);
    }
  }

 private:
  static constexpr u32 span_tiles = C.span_rows / C.tile_rows;
  static_assert(C.span_rows % C.tile_rows == 0);

  /// The first of the item's tiles in the span that has `tile`.
  [[nodiscard]] SB_INLINE int first_of_span(int tile) const {
    return greater(static_cast<int>(tile / span_tiles * span_tiles), tiles_.begin);
  }

  Range tiles_;
  int tile_;
  int head_ = 0;
};

}  // namespace samebits::ops::attention_backward::sm80
