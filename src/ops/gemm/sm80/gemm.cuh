// The portable GEMM, dense or grouped. A block streams tiles of a and b through a ring of stages by cp.async, and each
// of its warps sums a part of the output tile over all of K, in order, by mma.sync.
#pragma once

#include "ops/gemm/common/epilogue.cuh"
#include "ops/gemm/sm80/load.cuh"
#include "ops/gemm/sm80/multiply.cuh"

namespace samebits::ops::gemm::sm80 {

/// The main loop, for a warp of either role or of both. The ring's first loads have started.
template <Config C, bool Produces, bool Multiplies>
SB_INLINE void sum_tile(const Params<C.gemm.keeps>& p, const Tile& tile, Producer<C>& producer,
                        Multiplier<C>& multiplier) {
  // Short stages between promotions have a loop of their own, or each would issue a promotion under a predicate.
  constexpr int period = Multiplies && C.promotes() ? ceil_div(promotion_k, C.shared().a.block_k) : 1;
  Stages<C> stages(ptx::shared_base());
  const auto run_stage = [&](bool multiplies, bool promotes) {
    stages.wait();
#pragma unroll
    for (int step = 0; step < C.steps(); ++step) {
      if (multiplies) multiplier.read(stages, step);
      if constexpr (Produces) producer.work(stages, step);
      if (multiplies) multiplier.multiply_previous(step);
      if (promotes) multiplier.promote_if_due(stages, step, p.k);
    }
    stages.advance();
  };

  if constexpr (Multiplies && C.widens()) run_stage(false, false);
#pragma unroll 1
  while (stages.index() < tile.k_blocks) {
    run_stage(Multiplies, Multiplies);
#pragma unroll 1
    for (int i = 1; i < period; ++i) run_stage(true, false);
  }
  stages.drain();
  if constexpr (Multiplies) {
    multiplier.multiply_previous(0);
    multiplier.promote_if_due(stages, 0, p.k);
  }
  if constexpr (scales_partial_sums(C.gemm.a_blocks) || scales_partial_sums(C.gemm.b_blocks)) {
    sync_block<C>();  // the last promotion has read its scales from a stage
  }
}

template <Config C>
SB_INLINE void compute_tile(const Params<C.gemm.keeps>& p, const Tile& tile, RangeOfK k, int warp) {
  Multiplier<C> multiplier(warp);
  Producer<C> producer(p, tile, k, static_cast<int>(threadIdx.x) - (C.threads() - C.producer_threads()));
  const bool produces = !C.specialized() || warp >= C.multiplying_warps();
  // The loads come first, since the epilogue waits for its bias and scales.
  if (produces && tile.k_blocks > 0) producer.fill(Stages<C>(ptx::shared_base()));
  // Each group ends in a short tile. There a warp that has no rows leaves the tensor core to the others.
  if (C.specialized() ? produces : C.gemm.grouped && multiplier.row() >= tile.row_end - tile.row) {
    if (tile.k_blocks > 0) sum_tile<C, true, false>(p, tile, producer, multiplier);
    return;
  }
  Epilogue<C.epilogue(), C.shared().epilogue> epilogue(p, tile, warp, multiplier.column());
  const float tensor_scale = p.alpha * p.a_scales.of_row(0, 0, 0) * p.b_columns.scales.of_row(0, 0, 0);
  if (tile.k_blocks > 0) sum_tile<C, !C.specialized(), true>(p, tile, producer, multiplier);
  const int end = lesser(multiplier.row() + C.shape().warp_m, tile.row_end - tile.row);
#pragma unroll 1
  for (int row = multiplier.row(); row < end; row += core::warp_rows) {
    epilogue.start_rows(row);
    float sums[C.shape().warp_n / 2];
    multiplier.take_rows(sums);
    epilogue.finish(sums, tensor_scale, ptx::shared_base());
  }
}

/// As a rule the grid has a block for each tile. Where it has fewer, each takes a fixed share.
template <Config C>
SB_INLINE void run_block(const Params<C.gemm.keeps>& p) {
  ptx::pdl_wait_and_launch_dependents();
  if constexpr (has_given_scale(C.gemm.out_format)) {
    const OutScales& scales = p.out_scales;
    if (blockIdx.x == 0 && threadIdx.x == 0 && scales.used != scales.given) *scales.used = given_scale(scales);
  }
  const int warp = core::warp_index();
  const auto finder = item_finder<C.gemm.grouped>(p, C.gemm.block_m);
#pragma unroll 1
  for (int index = p.schedule.preferred.first + static_cast<int>(blockIdx.x); index < p.schedule.items;
       index += p.schedule.preferred.stride) {
    Item item;
    if (!finder.find(index, item)) return;
    Tile tile = p.schedule.tile(item, {0, 0}, {C.gemm.block_m, C.gemm.out_columns()}, p.k_blocks);
    if (C.gemm.grouped && item.matrix < 0) {
      tile.matrix = tile.k_blocks = 0;
      tile.zero_fill = 1;
    }
    RangeOfK k = {0, p.k};
    if constexpr (C.gemm.groups_cut_k()) {
      k = RangeOfK::of_group(p, item.matrix);
      tile.k_blocks = ceil_div(k.end - k.begin, C.shared().a.block_k);
    }
    compute_tile<C>(p, tile, k, warp);
    sync_block<C>();  // the next tile's stages take the epilogue's memory
  }
}

template <Config C>
__global__ void __launch_bounds__(C.threads(), C.blocks_per_sm())
    gemm_sm80(const __grid_constant__ Params<C.gemm.keeps> p) {
  run_block<C>(p);
}

template <MergedConfig C>
__global__ void __launch_bounds__(Config{C.gemm}.threads(), Config{C.gemm}.blocks_per_sm())
    gemm_sm80_merged(const __grid_constant__ MergedParams p) {
  run_block<Config{C.gemm}>(p.products[blockIdx.x < p.first_blocks[1] ? 0 : blockIdx.x < p.first_blocks[2] ? 1 : 2]);
}

}  // namespace samebits::ops::gemm::sm80
