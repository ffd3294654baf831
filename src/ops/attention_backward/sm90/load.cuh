// The producer warps' loads.
#pragma once

#include "device/ptx/copy.cuh"
#include "ops/attention_backward/sm90/rings.cuh"

namespace samebits::ops::attention_backward::sm90 {

/// Loads a warpgroup's resident rows, unless they meet nothing.
template <Config C>
SB_INLINE void load_resident(const Params& p, Rings<C>& rings, const Item& item, int warpgroup) {
  const Range rows = rows_of<C>(item, warpgroup);
  if (tiles_seen_by<C>(item.sequence, rows).empty()) return;
  const ptx::Coordinates origin = {item.batch, rows.begin, item.head, 0};
  const bool has_x = !C.split() || warpgroup == 0;
  const bool has_y = !C.split() || warpgroup == 1;
  rings.resident.fill((has_x ? C.resident_x().bytes() : 0) + (has_y ? C.resident_y().bytes() : 0), [&](u32 barrier) {
    if (has_x) rings.resident_x().template load<1>(p.resident_x, origin, barrier);
    if (has_y) rings.resident_y().template load<1>(p.resident_y, origin, barrier);
  });
}

/// Feeds the ring of x or of y.
template <Config C, class Stream>
class StreamLoader {
 public:
  SB_INLINE StreamLoader(const Params& p, const Stream& stream, const TensorMap& map, const float* statistics,
                         u32 tail_barrier)
      : p_(p), stream_(stream), map_(map), statistics_(statistics), tail_barrier_(tail_barrier) {}

  /// Tiles come last to first, each for every head in turn. So causal items that start together share them in L2.
  SB_INLINE void load(const Item& item) {
#pragma unroll 1
    for (int tile = item.tiles.end - 1; tile >= item.tiles.begin; --tile) {
      const int live_rows = item.sequence.keys.end - tile * C.tile_rows;
      ptx::Coordinates origin = {item.streamed_batch, item.sequence.key_row + tile * C.tile_rows, item.streamed_head,
                                 0};
#pragma unroll 1
      for (int head = 0; head < streamed_heads<C>(p_); ++head, ++origin.axis[2], stream_.advance()) {
        stream_.wait_until_empty();
        if constexpr (C.keys_resident()) copy_statistics(origin, live_rows);
        live_rows >= C.tile_rows ? start_tile(origin, stream_.full_barrier()) : load_tail(origin, live_rows);
      }
    }
  }

 private:
  static constexpr int panels = Stream::shape.panels();
  static constexpr int panel_bytes = Stream::shape.panel_bytes();
  static constexpr int panel_row_bytes = Stream::shape.panel_row_bytes();

  SB_INLINE void start_tile(ptx::Coordinates origin, u32 barrier) const {
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect_tx(barrier, panels * panel_bytes);
      stream_.tile().template load<1>(map_, origin, barrier);
    }
  }

  /// A sequence may start at any row, which is too little alignment for a bulk copy.
  SB_INLINE void copy_statistics(ptx::Coordinates origin, int live_rows) const {
    const float* first = statistics_ + p_.statistics.index(origin.axis[0], origin.axis[1], origin.axis[2]);
#pragma unroll
    for (int base = 0; base < C.tile_rows; base += core::warp_threads) {
      const int row = base + core::lane_index();
      const u32 to = stream_.statistics() + 4 * statistic_place(row);
      if (row < C.tile_rows) ptx::cp_async_4(to, first + lesser(row, live_rows - 1));
    }
    ptx::cp_async_mbarrier_arrive(stream_.full_barrier());
    __syncwarp();
  }

  /// The rows behind a sequence may hold anything, and a weight of 0 would not remove a NaN. So its last tile lands on
  /// the loader's own barrier, and is passed on once those rows are zeros. The swizzle stays within a row.
  SB_INLINE void load_tail(ptx::Coordinates origin, int live_rows) {
    start_tile(origin, tail_barrier_);
    ptx::mbarrier_wait(tail_barrier_, tail_parity_);
    tail_parity_ ^= 1;
#pragma unroll 1
    for (int at = live_rows * panel_row_bytes + 16 * core::lane_index(); at < panel_bytes;
         at += 16 * core::warp_threads) {
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) ptx::fill_16_bytes(stream_.address() + panel * panel_bytes + at, 0);
    }
    ptx::fence_async_proxy();
    stream_.publish();
  }

  const Params& p_;
  Stream stream_;
  const TensorMap& map_;
  const float* statistics_;
  u32 tail_barrier_;
  u32 tail_parity_ = 0;
};

}  // namespace samebits::ops::attention_backward::sm90
