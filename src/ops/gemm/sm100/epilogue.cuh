// The epilogue warps, two warpgroups. Each warp takes 16 rows of sums from TMEM, and runs the epilogue on them while
// the tensor core fills another buffer.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "ops/gemm/common/epilogue.cuh"
#include "ops/gemm/sm100/pipeline.cuh"
#include "ops/gemm/sm100/scales.cuh"

namespace samebits::ops::gemm::sm100 {

/// The FP32 block scales of a warp's partial sums. They are fetched a part ahead.
template <Config C>
class PartScales {
 public:
  /// The warp's rows start at the tile's `row`.
  SB_INLINE PartScales(const gemm::Params& p, const Tile& tile, int row) {
#pragma unroll
    for (int i = 0; i < a_count; ++i) a_rows_[i] = Scales::of_a(p, tile, row + core::lane_index() / 4 + 8 * i);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      b_rows_[half] = Scales::of_b<C>(p, tile, half * C.gemm.block_n / 2 + (by_column ? core::lane_index() : 0));
    }
    fetch(0);
  }

  SB_INLINE void fetch(int part) {
#pragma unroll
    for (int i = 0; i < a_count; ++i) of_a_[i] = a_rows_[i].value(part);
#pragma unroll
    for (int i = 0; i < per_half; ++i) {
      of_b_[i] = b_rows_[0].value(part, i * core::warp_threads);
      of_b_[per_half + i] = b_rows_[1].value(part, i * core::warp_threads);
    }
  }

  /// The scale of the thread's `i`-th sum. All lanes call this together.
  [[nodiscard]] SB_INLINE float of_sum(int i) const {
    const float a = a_count > 0 ? of_a_[i / 2 % 2] : 1.0F;
    if constexpr (per_half == 0) return a;
    if constexpr (!by_column) return a * of_b_[i / (C.gemm.block_n / 4)];
    return a * __shfl_sync(core::all_lanes, of_b_[i / 16], i / 4 % 4 * 8 + core::lane_index() % 4 * 2 + i % 2);
  }

 private:
  using Scales = RowScales<Format::fp8_1x128>;
  // The lanes share out the columns' scales. Otherwise each half of the tile has one.
  static constexpr bool by_column = C.gemm.b_blocks == Format::fp8_1x128;
  static constexpr int a_count = scales_partial_sums(C.gemm.a_blocks) ? 2 : 0;
  static constexpr int per_half = by_column                              ? C.gemm.block_n / 2 / core::warp_threads
                                  : scales_partial_sums(C.gemm.b_blocks) ? 1
                                                                         : 0;

  Scales a_rows_[2];
  Scales b_rows_[2];
  float of_a_[2] = {};
  float of_b_[greater(2 * per_half, 1)] = {};
};

/// Calls `use(i, sum)` on each of the thread's sums in the buffer at `address`.
template <int Columns, class Use>
SB_INLINE void read_sums(u32 address, Use use) {
  constexpr int at_once = 32;  // ptxas runs several loads ahead, and spills if they are wider
#pragma unroll
  for (int column = 0; column < Columns; column += at_once) {
    float sums[at_once / 2];
    ptx::tmem_load_fragment(sums, address + column);
    ptx::tmem_wait_loads();
    ptx::fence_operands(sums);
#pragma unroll
    for (int i = 0; i < at_once / 2; ++i) use(column / 2 + i, sums[i]);
  }
}

template <Config C>
SB_INLINE void run_epilogue_warp(const gemm::Params& p, Pipeline<C>& pipe, u32 shared, int warp) {
  constexpr gemm::Config plain = C.epilogue();
  constexpr int columns = plain.block_n;
  // A warp reaches 32 lanes, and shares them with one of the other warpgroup.
  const int row = warp % core::warpgroup_warps * core::warp_threads + warp / core::warpgroup_warps * core::warp_rows;
  const u32 buffers = pipe.tmem() + core::tmem_offset(row, 0);
  const float tensor_scale = p.alpha * p.a_scales.of_row(0, 0, 0) * p.b_columns.scales.of_row(0, 0, 0);
  PipelineState buffer;
  pipe.follow([&](const Tile& tile, int k_blocks) {
    Epilogue<plain, C.shared().epilogue> epilogue(p, tile, warp, 0);
    epilogue.start_rows(row);
    float sums[columns / 2] = {};
    if constexpr (C.promotes()) {
      PartScales<C> scales(p, tile, row);
      take_sums(pipe, buffer, k_blocks, [&](int part, int slot) {
        read_sums<columns>(buffers + slot * columns,
                           [&](int i, float sum) { sums[i] = __fmaf_rn(sum, scales.of_sum(i), sums[i]); });
        scales.fetch(part + 1);
      });
    } else {
      take_sums(pipe, buffer, k_blocks, [&](int /*part*/, int slot) {
        read_sums<columns>(buffers + slot * columns, [&](int i, float sum) { sums[i] = sum; });
      });
    }
    epilogue.finish(sums, tensor_scale, shared);
  });
  if constexpr (plain.aligned) core::wait_for_staging();
}

}  // namespace samebits::ops::gemm::sm100
