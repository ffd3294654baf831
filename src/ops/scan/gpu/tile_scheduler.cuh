// The persistent tile scheduler.
//
// A tile waits only for tiles of lower number. Where it waits for blocks outside its cluster, every number comes from a
// ticket, so each of those tiles belongs to a block that is running, however few the GPU lets run.
#pragma once

#include "device/ptx/exchange.cuh"
#include "ops/scan/gpu/stage.cuh"

namespace samebits::ops::scan {

/// Segments that overlap would wait for totals that nobody publishes. The whole producer warp calls this.
SB_INLINE bool offsets_decrease(const Params& params) {
  u64 order_flags = 0;
#pragma unroll
  for (int first = 0; first < max_prepare_blocks; first += core::warp_threads) {
    const int block = first + core::lane_index();
    if (block < params.prepare_blocks) order_flags |= params.states.order_flags()[block];
  }
  return __any_sync(core::all_lanes, order_flags != 0) != 0;
}

template <Tiling TheTiling>
class TileScheduler {
 public:
  SB_INLINE explicit TileScheduler(const Params& params) : params_(params) {}

  /// The block's next tile, given its last if it has had one. The whole producer warp calls this.
  [[nodiscard]] SB_INLINE TileRange next(const TileRange& last) {
    if constexpr (TheTiling == Tiling::segments) {
      return rest_ > 0 ? rest_of_window(last) : next_window();
    } else {
      // With a block for every tile, a second ticket would only delay the end.
      if (number_ >= 0 && gridDim.x == params_.tiles) return {};
      number_ = TheTiling == Tiling::chained ? ticket() : number_ < 0 ? blockIdx.x : number_ + gridDim.x;
      return numbered(number_);
    }
  }

  [[nodiscard]] SB_INLINE i64 number() const { return number_; }

  [[nodiscard]] SB_INLINE TileRange numbered(i64 number) const {
    if (number >= params_.tiles) return {};
    const Layout& layout = params_.layout;
    if constexpr (TheTiling == Tiling::packed) {
      const i64 row = number * params_.tile_rows;
      const i64 rows = lesser<i64>(params_.tile_rows, layout.rows - row);
      return {.count = static_cast<int>(rows * layout.length()), .row = row};
    } else {
      const Place place = TheTiling == Tiling::cluster ? Place{ptx::cluster_index(), ptx::cluster_rank()} : at(number);
      const i64 begin = i64{place.index} * piece_length;
      const auto count = static_cast<int>(lesser<i64>(layout.length() - begin, piece_length));
      return {count, count == piece_length, place.index, place.row, begin};
    }
  }

 private:
  struct Place {
    i64 row;
    int index;  // of the piece or window in that row
  };

  /// Rows take turns, which gives a tile's predecessor the longest start.
  [[nodiscard]] SB_INLINE Place at(u64 number) const {
    const auto index = static_cast<int>(number / params_.layout.rows);
    return {static_cast<i64>(number - index * params_.layout.rows), index};
  }

  [[nodiscard]] SB_INLINE i64 ticket() const {
    u64 ticket = 0;
    if (core::lane_index() == 0) ticket = ptx::fetch_and_increment(params_.states.words);
    return __shfl_sync(core::all_lanes, static_cast<i64>(ticket), 0);
  }

  /// From the piece that holds a window's first position, up to the one that holds the next window's. The pieces after
  /// the first are shorter than a window, so none of them is full. A window inside one piece has no tile.
  [[nodiscard]] SB_INLINE TileRange next_window() {
    while (true) {
      const i64 number = ticket();
      if (number >= params_.tiles) return {};
      const Place place = at(number);
      const Boundary* here = static_cast<const Boundary*>(params_.states.boundaries()) + place.index;
      const Boundary from = here[0];
      const Boundary to = here[1];
      const auto count = static_cast<int>(to.begin - from.begin);
      if (count == 0) continue;
      const int first = lesser(from.reach, piece_length);
      rest_ = count > piece_length ? count - first : 0;
      rest_piece_ = from.reach > first ? from.piece + 1 : 0;
      return {count - rest_, first == piece_length, from.piece, place.row, from.begin, from.next_cut, to.next_cut};
    }
  }

  [[nodiscard]] SB_INLINE TileRange rest_of_window(const TileRange& first) {
    const TileRange rest = {rest_,           false,        rest_piece_, first.row, first.begin + first.count,
                            first.first_cut, first.end_cut};
    rest_ = 0;
    return rest;
  }

  const Params& params_;
  i64 number_ = -1;
  int rest_ = 0;  // positions of the window that its first tile had no room for
  int rest_piece_ = 0;
};

}  // namespace samebits::ops::scan
