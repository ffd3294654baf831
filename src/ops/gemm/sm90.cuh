// GEMM for Hopper. Persistent blocks walk the output tiles. One warp streams tiles of a and b into a ring; each
// consumer warpgroup sums 64 rows of the output tile over all of K, in order, and stores them while the ring fills for
// the next.
#pragma once

#include "device/core/ring.cuh"
#include "device/core/roles.cuh"
#include "device/core/store.cuh"
#include "device/core/tile.cuh"
#include "ops/gemm/config.h"

namespace samebits::ops::gemm {

template <Config C>
struct Sm90 {
  static_assert(core::fits_shared_memory<C.shared_bytes()>());

  using Ring = core::Ring<C.stages(), C.stage_bytes()>;
  using ATile = core::Tile<C.a_tile()>;
  using BTile = core::Tile<C.b_tile()>;
  using Sums = float[C.block_n / 2];
  static constexpr int steps = C.a_tile().row_bytes() / core::mma_step_bytes;

  static SB_INLINE ATile a_tile(const Ring& ring) { return {ring.address()}; }
  static SB_INLINE BTile b_tile(const Ring& ring) { return {ring.address() + C.a_tile().bytes()}; }

  static SB_INLINE void produce(const Params& p, Ring ring) {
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
      b.axis[C.b_transposed ? 3 : 2] = tile.n * C.block_n;
#pragma unroll 1
      for (int block = 0; block < p.k_blocks; ++block, ring.advance()) {
        a.axis[3] = b.axis[b_k_axis] = block * C.block_k();
        ring.wait_until_empty();
        ptx::mbarrier_arrive_expecting(ring.full_barrier(), C.stage_bytes());
        a_tile(ring).template load<2>(p.a, a, ring.full_barrier(), a_sharers);
        b_tile(ring).template load<2>(p.b, b, ring.full_barrier(), b_sharers);
      }
    }
    if (ptx::cluster_size() > 1) ring.drain();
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
  static SB_INLINE void sum_with_promotion(Sums& sums, Ring& ring, int row, int k_blocks) {
    constexpr int parts = C.block_n > 192 ? 2 : 1;
    constexpr int count = C.block_n / parts / 2;
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block) {
      ring.wait_until_full();
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        float partial[count];
        multiply(partial, ring, row, part * 2 * count, false);
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        if (part == parts - 1) ring.release_and_advance();
#pragma unroll
        for (int i = 0; i < count; ++i) sums[part * count + i] += partial[i];
        ptx::pin(sums);
      }
    }
  }

  /// The bias of one tile. Each thread fetches a share before the main loop, which hides the latency.
  class Bias {
   public:
    SB_INLINE Bias(const Params& p, int first_column) {
#pragma unroll
      for (int i = 0; i < share; ++i) {
        const int column = first_column + place(i);
        values_[i] = p.bias && column < p.out_view.shape[3] ? core::read_float(p.bias, column) : 0.0F;
      }
    }

    /// sums = sums · scale + bias, with one rounding.
    SB_INLINE void apply(Sums& sums, float scale, u32 shared, int warpgroup) const {
      const u32 copy = shared + C.bias_offset() + warpgroup * C.bias_bytes();
      ptx::barrier_sync(1 + warpgroup, core::warpgroup_threads);  // every warp has read the last tile's
#pragma unroll
      for (int i = 0; i < share; ++i) {
        if (place(i) < C.block_n) ptx::store_f32(copy + 4 * place(i), values_[i]);
      }
      ptx::barrier_sync(1 + warpgroup, core::warpgroup_threads);
#pragma unroll
      for (int j = 0; j < C.block_n / 8; ++j) {
        float pair[2];
        ptx::load_f32x2(copy + 32 * j + core::lane_index() % 4 * 8, pair);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * j + i] = __fmaf_rn(sums[4 * j + i], scale, pair[i % 2]);
      }
    }

   private:
    static constexpr int share = ceil_div<int>(C.block_n, core::warpgroup_threads);
    static SB_INLINE int place(int i) {
      return i * core::warpgroup_threads + static_cast<int>(threadIdx.x % core::warpgroup_threads);
    }

    float values_[share];
  };

  static SB_INLINE void store(const Params& p, const Sums& sums, TileIndex tile, u32 shared, int warp) {
    const int first_row = tile.m * C.block_m + warp * core::warp_rows;
    const int first_column = tile.n * C.block_n;
    if constexpr (C.tma_store) {
      core::store_by_tma<C.out_rows(), C.warp_staging_bytes>(sums,
                                                             shared + C.staging_offset() + warp * C.warp_staging_bytes,
                                                             p.out, {tile.outer, tile.inner, first_row, first_column});
    } else {
      const View4& out = p.out_view;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + core::lane_index() / 4 + 8 * half;
        if (row >= out.shape[2]) continue;
        const i64 offset = tile.outer * out.stride[0] + tile.inner * out.stride[1] + row * out.stride[2] + first_column;
        core::store_row<C.out>(sums, half, out.data, offset, static_cast<int>(out.shape[3]) - first_column);
      }
    }
  }

  static SB_INLINE void consume(const Params& p, Ring ring, u32 shared, int warp) {
    const int warpgroup = warp / core::warpgroup_warps;
    const float scale = p.alpha * (p.a_scale ? *p.a_scale : 1.0F) * (p.b_scale ? *p.b_scale : 1.0F);

    for (int item = ptx::cluster_index(); item < p.schedule.items; item += ptx::cluster_count()) {
      const TileIndex tile = p.schedule.tile(item, ptx::cluster_rank());
      const Bias bias(p, tile.n * C.block_n);
      Sums sums = {};
      if constexpr (is_fp8(C.a)) {
        sum_with_promotion(sums, ring, warpgroup * core::warpgroup_rows, p.k_blocks);
      } else {
        sum_in_tensor_core(sums, ring, warpgroup * core::warpgroup_rows, p.k_blocks);
      }

      if (p.bias) {
        bias.apply(sums, scale, shared, warpgroup);
      } else if (scale != 1.0F) {
#pragma unroll
        for (float& sum : sums) sum *= scale;
      }
      store(p, sums, tile, shared, warp);
    }
    if constexpr (C.tma_store) core::wait_for_staging();
  }
};

template <Config C>
__global__ void __launch_bounds__(C.threads(), 1) gemm_sm90(const __grid_constant__ Params p) {
  using Body = Sm90<C>;
  const u32 shared = ptx::shared_base();
  const typename Body::Ring ring(shared, shared + C.barrier_offset());
  core::run_roles<1, C.consumers(), 232>(
      [&] {
        if (threadIdx.x != 0) return;
        if (p.k_blocks > 0) {
          ptx::prefetch(p.a);
          ptx::prefetch(p.b);
        }
        if constexpr (C.tma_store) ptx::prefetch(p.out);
        ring.init(C.consumer_warps());
      },
      [&](int /*warp*/) { Body::produce(p, ring); }, [&](int warp) { Body::consume(p, ring, shared, warp); });
}

}  // namespace samebits::ops::gemm
