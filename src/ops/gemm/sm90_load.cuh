// The producer warps. One has the TMA unit load the elements. Up to three more copy block scales a word at a time, so
// that those may lie as checkpoints store them.
#pragma once

#include "device/ptx/copy.cuh"
#include "ops/gemm/sm90_stages.cuh"
#include "ops/gemm/tiles.cuh"

namespace samebits::ops::gemm {

/// Narrow tiles are bound by this loop, so a block that shares nothing has a form of its own.
template <Config C, bool Shared>
SB_INLINE void load_elements(const Params& p, u32 shared) {
  // Finding a tile takes the whole warp only if it is mailed. A lone lane saves an election for each stage.
  if (!C.queued && !ptx::elect_one()) return;
  const ClusterShape shape = Shared ? p.schedule.fleet(ptx::cluster_size()).shape : ClusterShape{};
  const int rank = ptx::cluster_rank();
  const core::Sharers a_sharers = {shape.n, shape.place(rank).column, shape.same_row(rank)};
  const core::Sharers b_sharers = {shape.m, shape.place(rank).row, shape.same_column(rank)};
  const int bytes = p.a_rows * C.a_load().row_bytes() + C.b_tile().bytes();
  const u64 b_policy = ptx::l2_policy(p.streams_b != 0);

  Stages<C> stages(shared);
  int early_stages = 0;
  Tiles<C>::lead(p, shared, [&](const Tile& tile) {
    const auto b_at = [&](int block) -> ptx::Coordinates {
      const int k = block * (C.block_k() / values_in(C.b));
      return {tile.outer, tile.matrix, C.b_transposed ? k : tile.column, C.b_transposed ? tile.column : k};
    };
    if constexpr (!C.queued) {
#pragma unroll 1
      for (; !Shared && early_stages < p.early_stages; ++early_stages) {
        core::Tile<C.b_load()>::prefetch(p.b, b_at(early_stages));
        if constexpr (C.gated()) core::Tile<C.b_load()>::prefetch(p.up, b_at(early_stages));
      }
      wait_for_inputs(p);
    }
#pragma unroll 1
    for (int block = 0; block < tile.k_blocks; ++block, stages.advance()) {
      const ptx::Coordinates a = {tile.outer, tile.inner, tile.row, block * C.a_load().columns};
      const ptx::Coordinates b = b_at(block);
      stages.wait_until_empty();
      if (C.queued && !ptx::elect_one()) continue;
      const u32 barrier = stages.full_barrier();
      ptx::mbarrier_arrive_expecting(barrier, bytes);
      stages.loaded_b(0).template load<2>(p.b, b, barrier, b_sharers, b_policy);
      if constexpr (C.gated()) stages.loaded_b(1).template load<2>(p.up, b, barrier, b_sharers, b_policy);
      stages.loaded_a().template load<2>(p.a, a, barrier, a_sharers);
    }
  });
  if constexpr (Shared) stages.drain();
  ptx::wait_for_prior_grid();  // a second launch ends after the first, so that later work follows both
}

/// Some rows' block scales, a stage at a time. Neighbouring lanes take the words of one row. Rows past `end` keep
/// whatever they held, and blocks past K get 0.
template <Config C, Format F, int Rows>
class ScaleCopier {
 public:
  SB_INLINE ScaleCopier(const Params& p, const BlockScales& scales, int outer, int inner, int first, int end)
      : scales_(scales), blocks_left_(ceil_div(p.k, block_length(F))) {
    const int row = core::lane_index() / words;
    rows_left_ = row < rows_at_once ? lesser(Rows, end - first) - row : 0;
#pragma unroll
    for (int i = 0; i < pointers; ++i) {
      const i64 offset = scales.offset(outer, inner, first + row + i * rows_at_once);
      from_[i] = static_cast<const u8*>(scales.data) + (bytes ? offset : 4 * (offset + word() * scales.stride[3]));
    }
  }

  SB_INLINE void copy_next(u32 to) {
    to += 4 * core::lane_index();
    const u8* row = from_[0];
#pragma unroll
    for (int i = 0; i < copies; ++i, to += 4 * words * rows_at_once) {
      const bool wanted = i * rows_at_once < rows_left_;
      if constexpr (bytes) {
        const int start = 4 * word() - static_cast<int>(reinterpret_cast<u64>(row) % 4);
        if (wanted) ptx::copy_4_bytes(to, row + start, clamped(blocks_left_ - start, 0, 4));
        row += rows_at_once * scales_.stride[2];
      } else if constexpr (words > 1) {
        if (wanted) ptx::copy_4_bytes(to, from_[i], word() < blocks_left_ ? 4 : 0);
      } else {
        if (wanted) ptx::copy_4_bytes(to, from_[i]);
      }
    }
#pragma unroll
    for (const u8*& from : from_) from += C.scales_in_stage(F) * (bytes ? 1 : 4 * scales_.stride[3]);
    blocks_left_ -= C.scales_in_stage(F);
  }

 private:
  static constexpr bool bytes = scales_elements(F);
  static constexpr int words = C.scale_words(F);
  static constexpr int rows_at_once = core::warp_threads / words;
  static constexpr int copies = ceil_div(Rows, rows_at_once);
  static constexpr int pointers = bytes ? 1 : copies;  // FP32 scales may serve 128 rows, so they have no one stride

  static SB_INLINE int word() { return core::lane_index() % words; }

  const BlockScales& scales_;
  const u8* from_[pointers];
  int rows_left_;
  int blocks_left_;
};

/// `copier_of(tile)` makes a `ScaleCopier`, and `place(stages)` is where its first row goes.
template <Config C, class CopierOf, class Place>
SB_INLINE void copy_scales(const Params& p, u32 shared, CopierOf copier_of, Place place) {
  Stages<C> stages(shared);
  Tiles<C>::follow(p, shared, [&](const Tile& tile) {
    auto copier = copier_of(tile);
    if constexpr (!C.queued) wait_for_inputs(p);
#pragma unroll 1
    for (int blocks = tile.k_blocks; blocks > 0; --blocks, stages.advance()) {
      stages.wait_until_empty();
      copier.copy_next(place(stages));
      ptx::hold_for_copies(stages.full_barrier());
      stages.publish();
    }
  });
  ptx::wait_for_copies();
}

/// `warp` counts the `scale_warps()`: those of b's halves come first.
template <Config C>
SB_INLINE void load_scales(const Params& p, u32 shared, int warp) {
  if constexpr (C.b_blocks != Format::plain) {
    const BlockScales& scales = (C.gated() && warp == 1 ? p.up_columns : p.b_columns).blocks;
    const auto copier_of = [&](const Tile& tile) {
      const int first = tile.column + (C.gated() ? 0 : warp * C.block_n / 2);
      return ScaleCopier<C, C.b_blocks, C.b_scale_rows()>(p, scales, tile.outer, tile.matrix, first, p.n);
    };
    const auto place = [&](const Stages<C>& stages) { return stages.b_scales(warp * C.b_scale_rows()); };
    if (warp < 2) return copy_scales<C>(p, shared, copier_of, place);
  }
  if constexpr (C.a_blocks != Format::plain) {
    const auto copier_of = [&](const Tile& tile) {
      return ScaleCopier<C, C.a_blocks, C.block_m>(p, p.a_blocks, tile.outer, tile.inner, tile.row, tile.row_end);
    };
    copy_scales<C>(p, shared, copier_of, [](const Stages<C>& stages) { return stages.a_scales(0); });
  }
}

}  // namespace samebits::ops::gemm
