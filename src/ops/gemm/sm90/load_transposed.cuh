// The producer of a weight's gradient, whose operands both lie with the tokens, which are K, as their rows.
#pragma once

#include "device/ptx/bulk.cuh"
#include "ops/gemm/sm90/load.cuh"

namespace samebits::ops::gemm::sm90 {

/// An accumulator that a gradient is added to comes from DRAM. Each of a tile's last stages brings some rows to L2.
template <Config C>
SB_INLINE void prefetch_residual(const Params& p, const Tile& tile, int stages_left) {
  constexpr int rows = 8;
  const View4& view = p.residual;
  const int bytes = lesser<int>(p.n - tile.column, C.block_n) * size_of(C.residual) / 16 * 16;
  const int end = lesser(tile.row_end - tile.row, (stages_left + 1) * rows);
#pragma unroll 1
  for (int row = stages_left * rows; row < end && bytes > 0; ++row) {
    const i64 first = tile.outer * view.stride[0] + tile.inner * view.stride[1] + (tile.row + row) * view.stride[2];
    ptx::bulk_prefetch(static_cast<const u8*>(view.data) + (first + tile.column) * size_of(C.residual), bytes);
  }
}

/// The load warp's loop. A stage's rows are tokens, so the sharers' slices are always whole.
template <Config C, bool Shared>
SB_INLINE void load_transposed(const Params& p, u32 shared) {
  if (!C.queued && !ptx::elect_one()) return;
  const auto [a_sharers, b_sharers] = sharers_of<Shared>(p);
  Stages<C> stages(shared);
  TileScheduler<C>::lead(p, shared, [&](const Tile& tile) {
    wait_for_inputs(p);
    const RangeOfK range = C.groups_cut_k() ? RangeOfK::of_group(p, tile.matrix) : RangeOfK{0, p.k};
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += C.block_k(), stages.advance()) {
      stages.wait_until_empty();
      if (C.queued && !ptx::elect_one()) continue;
      const auto at = [&](int column) -> ptx::Coordinates {
        return {tile.outer, C.groups_cut_k() ? 0 : tile.inner, k, column};
      };
      const u32 barrier = stages.full_barrier();
      ptx::mbarrier_arrive_expect_tx(barrier, C.stage_bytes());
      stages.loaded_b(0).template load<2>(p.b, at(tile.column), barrier, b_sharers);
      stages.loaded_a().template load<2>(p.a, at(tile.row), barrier, a_sharers);
      if constexpr (C.has_residual && C.aligned) prefetch_residual<C>(p, tile, (range.end - k - 1) / C.block_k());
    }
  });
  if constexpr (Shared) stages.drain();
  ptx::pdl_wait();
}

}  // namespace samebits::ops::gemm::sm90
