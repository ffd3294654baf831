// GEMM for Hopper. Persistent blocks walk the output tiles. One warp streams tiles of a and b into a ring; each
// consumer warpgroup sums 64 rows of the output tile over all of K, in order, and stores them while the ring fills for
// the next.
#pragma once

#include "device/core/ring.cuh"
#include "device/core/roles.cuh"
#include "device/core/tile.cuh"
#include "device/ptx/copy.cuh"
#include "ops/gemm/config.h"
#include "ops/gemm/epilogue.cuh"

namespace samebits::ops::gemm {

template <Config C>
struct Sm90 {
  static_assert(core::fits_shared_memory<C.shared_bytes()>());

  using Ring = core::Ring<C.stages(), C.stage_bytes()>;
  using ATile = core::Tile<C.a_tile()>;
  using BTile = core::Tile<C.b_tile()>;
  using Sums = float[C.block_n / 2];
  static constexpr int loader_warps = C.block_scales ? 2 : 1;
  static constexpr int steps = C.a_tile().row_bytes() / core::mma_step_bytes;

  static SB_INLINE ATile a_tile(const Ring& ring) { return {ring.address()}; }
  static SB_INLINE BTile b_tile(const Ring& ring) { return {ring.address() + C.a_tile().bytes()}; }
  static SB_INLINE u32 scales(const Ring& ring, u32 shared) {
    return shared + C.scales_offset() + ring.stage() * C.stage_scale_bytes();
  }

  static SB_INLINE void load_tiles(const Params& p, Ring ring) {
    if (!ptx::elect_one()) return;
    const Schedule& schedule = p.schedule;
    const int rank = ptx::cluster_rank();
    const int place_m = schedule.place_m(rank);
    const int place_n = schedule.place_n(rank);
    // Neighbours along N need the same tile of a, and neighbours along M the same tile of b.
    const core::Sharers a_sharers = {schedule.cluster_n, place_n,
                                     static_cast<u16>((1 | 1 << schedule.cluster_m) << place_m)};
    const core::Sharers b_sharers = {schedule.cluster_m, place_m, static_cast<u16>(3 << 2 * place_n)};

    for (int item = ptx::cluster_index(); item < schedule.items; item += ptx::cluster_count()) {
      const TileIndex tile = schedule.tile(item, rank);
      ptx::Coordinates a = {tile.outer, tile.inner, tile.m * C.block_m, 0};
      ptx::Coordinates b = {tile.outer, tile.inner, 0, 0};
      constexpr int b_k_axis = C.b_transposed ? 2 : 3;
      b.axis[C.b_transposed ? 3 : 2] = tile.n * C.out_columns();
#pragma unroll 1
      for (int block = 0; block < p.k_blocks; ++block, ring.advance()) {
        a.axis[3] = b.axis[b_k_axis] = block * C.block_k();
        ring.wait_until_empty();
        ptx::mbarrier_arrive_expecting(ring.full_barrier(), p.a_rows * C.a_tile().row_bytes() + C.b_tile().bytes());
        a_tile(ring).template load<2>(p.a, a, ring.full_barrier(), a_sharers);
        const core::Tile<C.b_load()> first = {b_tile(ring).address};
        const core::Tile<C.b_load()> second = {first.address + C.b_load().bytes()};
        first.template load<2>(p.b, b, ring.full_barrier(), b_sharers);
        if constexpr (C.gated()) second.template load<2>(p.up, b, ring.full_barrier(), b_sharers);
      }
    }
    if (ptx::cluster_size() > 1) ring.drain();
  }

  /// A second warp brings each stage's block scales, one at a time, so they may lie in any order. Those of an operand
  /// that has none stay at the 1 that they start with.
  static SB_INLINE void load_scales(const Params& p, Ring ring, u32 shared) {
    constexpr int rows_per_lane = C.block_m / core::warp_threads;
    const int lane = core::lane_index();
    const bool of_a = p.a_scale.kind == Scaling::block;
    const bool of_b = p.b_scale.kind == Scaling::block && lane < 2;
    const Scales& b_scales = C.gated() && lane == 1 ? p.up_scale : p.b_scale;

    for (int item = ptx::cluster_index(); item < p.schedule.items; item += ptx::cluster_count()) {
      const TileIndex tile = p.schedule.tile(item, ptx::cluster_rank());
      const float* a[rows_per_lane];
#pragma unroll
      for (int i = 0; i < rows_per_lane; ++i) {
        const int row = tile.m * C.block_m + i * core::warp_threads + lane;
        a[i] = p.a_scale.of_row(tile.outer, tile.inner, lesser<i64>(row, p.out_view.shape[2] - 1));
      }
      const int column = tile.n * C.out_columns() + (C.gated() ? 0 : lane % 2 * C.block_n / 2);
      const float* b = b_scales.of_row(tile.outer, tile.inner, lesser<i64>(column, p.out_view.shape[3] - 1));
#pragma unroll 1
      for (int block = 0; block < p.k_blocks; ++block, ring.advance(), b += p.b_scale.stride[3]) {
        ring.wait_until_empty();
        const u32 to = scales(ring, shared) + 4 * lane;
#pragma unroll
        for (int i = 0; i < rows_per_lane; a[i++] += p.a_scale.stride[3]) {
          if (of_a) ptx::copy_4_bytes(to + 4 * core::warp_threads * i, a[i]);
        }
        if (of_b) ptx::copy_4_bytes(to + 4 * C.block_m, b);
        ptx::hold_for_copies(ring.full_barrier());
        ring.publish();
      }
    }
    ptx::wait_for_copies();
  }

  /// Issues one stage's products for this warpgroup's rows, and the columns that `sums` covers from `column` on.
  template <int Count>
  static SB_INLINE void multiply(float (&sums)[Count], const Ring& ring, int row, int column, bool accumulate) {
    const ATile a = a_tile(ring).from_row(row);
    const BTile b = b_tile(ring).from_row(column);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      ptx::wgmma<C.a, C.b, C.b_transposed>(
          sums, a.along_rows(step), C.b_transposed ? b.down_columns(step) : b.along_rows(step), accumulate || step > 0);
    }
    ptx::wgmma_commit();
  }

  /// 16-bit operands: the tensor core's accumulator carries the whole sum. A stage is issued before the last one ends.
  static SB_INLINE void sum_in_tensor_core(Sums& sums, Ring& ring, int row, int k_blocks) {
    int previous = 0;
    ptx::pin(sums);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, ring.advance()) {
      ring.wait_until_full();
      multiply(sums, ring, row, 0, true);
      ptx::wgmma_wait<1>();
      ring.release(previous, block > 0);
      previous = ring.stage();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    ring.release(previous, k_blocks > 0);
  }

  /// FP8 operands: the tensor core keeps only 13 bits, so each stage's sum starts from zero and is added in FP32. The
  /// other warpgroup has the tensor core meanwhile. The widest tile goes in halves, for want of registers.
  static SB_INLINE void sum_with_promotion(Sums& sums, Ring& ring, u32 shared, int warp, int k_blocks) {
    constexpr int parts = C.block_n > 192 ? 2 : 1;
    constexpr int count = C.block_n / parts / 2;
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block) {
      ring.wait_until_full();
      float of_a[2] = {1, 1};
      float of_b[2] = {1, 1};
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        float partial[count];
        multiply(partial, ring, first_row(warp), part * 2 * count, false);
        if (C.block_scales && part == 0) {
          const u32 row = scales(ring, shared) + 4 * (warp * core::warp_rows + core::lane_index() / 4);
          of_a[0] = ptx::load_f32(row);
          of_a[1] = ptx::load_f32(row + 4 * 8);
          ptx::load_f32x2(scales(ring, shared) + 4 * C.block_m, of_b);
          __syncwarp();  // one lane releases the stage for all
        }
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        if (part == parts - 1) ring.release_and_advance();
#pragma unroll
        for (int i = part * count; i < (part + 1) * count; ++i) {
          const float scale = of_a[i / 2 % 2] * of_b[i / (C.block_n / 4)];
          sums[i] = C.block_scales ? __fmaf_rn(partial[i % count], scale, sums[i]) : sums[i] + partial[i % count];
        }
        ptx::pin(sums);
      }
    }
  }

  /// Of the warp's warpgroup, in the tile.
  static SB_INLINE int first_row(int warp) { return warp / core::warpgroup_warps * core::warpgroup_rows; }

  static SB_INLINE void consume(const Params& p, Ring ring, u32 shared, int warp) {
    const float tensor_scale = p.alpha * p.a_scale.for_sum(0, 0, 0) * p.b_scale.for_sum(0, 0, 0);
    for (int item = ptx::cluster_index(); item < p.schedule.items; item += ptx::cluster_count()) {
      const Epilogue<C> epilogue(p, p.schedule.tile(item, ptx::cluster_rank()), warp);
      Sums sums = {};
      if constexpr (is_fp8(C.a)) sum_with_promotion(sums, ring, shared, warp, p.k_blocks);
      if constexpr (!is_fp8(C.a)) sum_in_tensor_core(sums, ring, first_row(warp), p.k_blocks);
      epilogue.finish(sums, tensor_scale, shared);
    }
    if constexpr (C.aligned) core::wait_for_staging();
  }

  static SB_INLINE void set_up(const Params& p, const Ring& ring, u32 shared) {
#pragma unroll 1
    for (int byte = 4 * static_cast<int>(threadIdx.x); byte < C.stages() * C.stage_scale_bytes();
         byte += 4 * C.threads()) {
      ptx::store_f32(shared + C.scales_offset() + byte, 1);
    }
    if (threadIdx.x != 0) return;
    if (p.k_blocks > 0) {
      ptx::prefetch(p.a);
      ptx::prefetch(p.b);
      if constexpr (C.gated()) ptx::prefetch(p.up);
    }
    if constexpr (C.aligned) ptx::prefetch(p.out);
    ring.init(C.consumer_warps(), loader_warps);
  }
};

template <Config C>
__global__ void __launch_bounds__(C.threads(), 1) gemm_sm90(const __grid_constant__ Params p) {
  using Body = Sm90<C>;
  const u32 shared = ptx::shared_base();
  const typename Body::Ring ring(shared, shared + C.barrier_offset());
  const auto produce = [&](int warp) {
    if (warp == 0) return Body::load_tiles(p, ring);
    if constexpr (C.block_scales) Body::load_scales(p, ring, shared);
  };
  core::run_roles<Body::loader_warps, C.consumers(), 232>([&] { Body::set_up(p, ring, shared); }, produce,
                                                          [&](int warp) { Body::consume(p, ring, shared, warp); });
}

}  // namespace samebits::ops::gemm
