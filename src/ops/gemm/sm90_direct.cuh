// The consumer for operands that the tensor core reads as they are: a warpgroup sums 64 rows of the tile.
#pragma once

#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/sm90_stages.cuh"

namespace samebits::ops::gemm {

template <Config C>
class DirectConsumer {
 public:
  SB_INLINE DirectConsumer(const Params& p, u32 shared, int warp) : p_(p), shared_(shared), warp_(warp) {}

  SB_INLINE void compute(const Tile& tile, Stages<C>& stages, float tensor_scale) const {
    const int k_blocks = C.grouped ? core::uniform(tile.k_blocks) : p_.k_blocks;
    // A group's last tile is often short.
    if (C.grouped && core::uniform(tile.row_end - tile.row) <= first_row()) {
#pragma unroll 1
      for (int block = 0; block < k_blocks; ++block) {
        stages.wait_until_full();
        stages.release_and_advance();
      }
      return;
    }
    Epilogue<C> epilogue(p_, tile, warp_, 0);
    epilogue.start_rows(warp_ * core::warp_rows);
    Sums sums = {};
    if constexpr (is_fp8(C.a)) sum_with_promotion(sums, stages, k_blocks);
    if constexpr (!is_fp8(C.a)) sum_in_tensor_core(sums, stages, k_blocks);
    epilogue.finish(sums, tensor_scale, shared_);
  }

 private:
  using Sums = float[C.block_n / 2];
  static constexpr int steps = C.a_tile().row_bytes() / core::mma_step_bytes;

  /// Of the warp's warpgroup, in the tile.
  [[nodiscard]] SB_INLINE int first_row() const { return warp_ / core::warpgroup_warps * core::warpgroup_rows; }

  /// Issues one stage's products for the columns that `sums` covers from `column` on.
  template <int Count>
  SB_INLINE void multiply(float (&sums)[Count], const Stages<C>& stages, int column, bool accumulate) const {
    const auto a = stages.a().from_row(first_row());
    const auto b = stages.b().from_row(column);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      ptx::wgmma<C.a, C.b, C.b_transposed>(
          sums, a.along_rows(step), C.b_transposed ? b.down_columns(step) : b.along_rows(step), accumulate || step > 0);
    }
    ptx::wgmma_commit();
  }

  /// 16-bit operands: the tensor core's accumulator carries the whole sum. A stage is issued before the last one ends.
  SB_INLINE void sum_in_tensor_core(Sums& sums, Stages<C>& stages, int k_blocks) const {
    int previous = 0;
    ptx::pin(sums);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stages.advance()) {
      stages.wait_until_full();
      multiply(sums, stages, 0, true);
      ptx::wgmma_wait<1>();
      stages.release(previous, block > 0);
      previous = stages.stage();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    stages.release(previous, k_blocks > 0);
  }

  /// FP8 operands: the tensor core keeps only 13 bits, so each stage's sum starts from zero and is added in FP32. The
  /// other warpgroup has the tensor core meanwhile. The widest tile goes in halves, for want of registers.
  SB_INLINE void sum_with_promotion(Sums& sums, Stages<C>& stages, int k_blocks) const {
    constexpr int parts = C.block_n > 192 ? 2 : 1;
    constexpr int count = C.block_n / parts / 2;
    constexpr bool by_column = C.b_blocks == Format::fp8_1x128;  // too many scales to hold, so they keep the stage
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stages.advance()) {
      stages.wait_until_full();
      float of_a[2] = {1, 1};
      float of_b[2] = {1, 1};  // for the tile's halves, or for a pair of columns
      load_block_scales(stages, of_a, of_b);
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        float partial[count];
        multiply(partial, stages, part * 2 * count, false);
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        if (!by_column && part == parts - 1) stages.release(stages.stage());
#pragma unroll
        for (int i = part * count; i < (part + 1) * count; ++i) {
          if (by_column && i % 4 == 0) ptx::load_f32x2(stages.b_scales(2 * i + core::lane_index() % 4 * 2), of_b);
          const float scale = of_a[i / 2 % 2] * of_b[by_column ? i % 2 : i / (C.block_n / 4)];
          sums[i] = C.scale_warps() > 0 ? __fmaf_rn(partial[i % count], scale, sums[i]) : sums[i] + partial[i % count];
        }
        ptx::pin(sums);
      }
      if constexpr (by_column) {
        __syncwarp();
        stages.release(stages.stage());
      }
    }
  }

  SB_INLINE void load_block_scales(const Stages<C>& stages, float (&of_a)[2], float (&of_b)[2]) const {
    if constexpr (C.a_blocks != Format::plain) {
      const int row = warp_ * core::warp_rows + core::lane_index() / 4;
      of_a[0] = ptx::load_f32(stages.a_scales(row));
      of_a[1] = ptx::load_f32(stages.a_scales(row + 8));
    }
    if constexpr (C.b_blocks == Format::fp8_128x128) ptx::load_f32x2(stages.b_scales(0), of_b);
  }

  const Params& p_;
  u32 shared_;
  int warp_;
};

}  // namespace samebits::ops::gemm
