// The load warp finds the block's tiles, and has the TMA unit stream its shares of `a` and `b` into the stages.
#pragma once

#include "ops/gemm/common/groups.cuh"
#include "ops/gemm/sm100/pipeline.cuh"

namespace samebits::ops::gemm::sm100 {

/// The map's box is one slice of one panel.
template <core::TileShape Shape, bool ForPair>
SB_INLINE void load_share(u32 tile, const TensorMap& map, ptx::Coordinates origin, Share share, u32 barrier) {
  const int slice_rows = Shape.rows >> share.slices / 2;
  const bool alone = share.count == share.slices;
#pragma unroll 1
  for (int row = share.first * slice_rows; row < (share.first + share.count) * slice_rows; row += slice_rows) {
#pragma unroll
    for (int panel = 0; panel < Shape.panels(); ++panel) {
      const u32 to = tile + panel * Shape.panel_bytes() + row * Shape.panel_row_bytes();
      ptx::Coordinates at = origin;
      at.axis[2] += row;
      at.axis[3] += panel * Shape.panel_columns();
      if constexpr (ForPair) {
        alone ? ptx::tma_load_for_pair(to, map, at, barrier)
              : ptx::tma_load_for_pairs(to, map, at, barrier, share.ranks);
      } else {
        alone ? ptx::tma_load(to, map, at, barrier) : ptx::tma_load_multicast(to, map, at, barrier, share.ranks);
      }
    }
  }
}

template <Config C>
SB_INLINE void load_tiles(const Params& params, Pipeline<C>& pipe) {
  const gemm::Params& p = params.gemm;
  constexpr bool for_pair = C.protocol().loads_signal_leader();
  constexpr core::TileShape a_load = C.a_load();
  constexpr core::TileShape b_load = C.b_load();
  constexpr int a_offset = C.a_load_offset();
  constexpr int b_offset = C.b_load_offset();
  constexpr int b_step = C.block_k() / values_in(C.gemm.b);
  const ClusterShape preferred = p.schedule.preferred.shape;
  const ClusterShape live = p.schedule.cluster_set(pipe.cluster_size()).shape;
  const Share of_a = share_of_a(preferred, live, pipe.rank());
  const Share of_b = share_of_b(preferred, live, pipe.rank(), C.paired());
  // A pair's odd block has the second half of b's tile. In a gated one, that is the up values.
  const bool second_half = C.paired() && pipe.rank() % 2 == 1;
  const TensorMap& b_map = C.gemm.gated() && second_half ? p.up : p.b;
  const int first_column = !C.gemm.gated() && second_half ? C.b_rows() : 0;

  const auto load = [&](const Tile& tile, int block, int slot) {
    if (!ptx::elect_one()) return;
    const u32 own = pipe.barrier(Barrier::full, slot);
    const u32 barrier = for_pair ? ptx::mapa(own, pipe.protocol().leader(pipe.rank())) : own;
    const int column = tile.column + first_column;
    const int k = block * b_step;
    const ptx::Coordinates b = {tile.outer, tile.matrix, C.gemm.b_transposed ? k : column,
                                C.gemm.b_transposed ? column : k};
    const ptx::Coordinates a = {tile.outer, tile.inner, tile.row, block * a_load.columns};
    const u32 stage = pipe.stage(slot);
    load_share<b_load, for_pair>(stage + b_offset, b_map, b, of_b, barrier);
    if constexpr (C.b_maps() == 2)
      load_share<b_load, for_pair>(stage + b_offset + C.b_load().bytes(), p.up, b, of_b, barrier);
    load_share<a_load, for_pair>(stage + a_offset, p.a, a, of_a, barrier);
  };

  const Work work = {p.schedule, {block_m, C.gemm.out_columns()}, p.k_blocks, params.launch_control != 0};
  const auto finder = item_finder<C.gemm.grouped>(p, block_m);
  run_load_warp(pipe, work, [&](int index, Item& item) { return finder.find(index, item); }, load);
}

}  // namespace samebits::ops::gemm::sm100
