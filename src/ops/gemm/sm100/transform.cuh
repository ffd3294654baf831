// The transform warps, one warpgroup. They put a stage's one-byte scales into the MMA's scale tiles, or else dequantize
// its quantized operands to 16 bits. Either way they fetch scales before they wait for the stage.
#pragma once

#include "ops/gemm/common/dequantize.cuh"
#include "ops/gemm/sm100/pipeline.cuh"
#include "ops/gemm/sm100/scales.cuh"

namespace samebits::ops::gemm::sm100 {

/// A thread takes one row of each operand.
template <Config C>
SB_INLINE void retile_scales(const gemm::Params& p, Pipeline<C>& pipe, int thread) {
  static_assert(C.gemm.block_n == core::scale_tile_rows);
  using Scales = RowScales<C.gemm.a_blocks>;
  constexpr int tiles = C.scale_tiles();
  constexpr int offset = C.scales_offset();
  PipelineState stage;
  pipe.follow([&](const Tile& tile, int k_blocks) {
    const Scales rows[2] = {Scales::of_a(p, tile, thread), Scales::template of_b<C>(p, tile, thread)};
    for (int block = 0; block < k_blocks; ++block) {
      u32 words[2 * tiles];
#pragma unroll
      for (int i = 0; i < 2 * tiles; ++i) words[i] = rows[i / tiles].template codes<4>(4 * (block * tiles + i % tiles));
      transform_stage(pipe, stage, [&](int slot) {
        const u32 to = pipe.stage(slot) + offset + core::scale_word_offset(thread);
#pragma unroll
        for (int i = 0; i < 2 * tiles; ++i) ptx::store_f32(to + i * core::scale_tile_bytes, __uint_as_float(words[i]));
      });
    }
  });
}

/// One thread's part of an operand that is dequantized from `Loaded` to `Dequantized`: some steps of one row.
template <core::TileShape Loaded, core::TileShape Dequantized, Format F>
class RowDequantizer {
 public:
  static SB_INLINE int row(int thread) { return thread % Dequantized.rows; }

  SB_INLINE RowDequantizer(RowScales<F> scales, int thread) : scales_(scales), thread_(thread) { fetch(0); }

  SB_INLINE void dequantize(u32 from, u32 to, int block) {
    using Of = Dequantizer<Loaded.dtype, F, Dequantized.dtype>;
    const u32 codes = codes_;
    fetch(block + 1);
#pragma unroll
    for (int i = 0; i < own_steps; ++i) {
      const int step = thread_ / Dequantized.rows * own_steps + i;
      u32 scales = 0;
      if constexpr (scales_elements(F)) scales = Of::scales(codes >> step * step_k / block_length(F) * 8 & 0xFF, 0);
      dequantize_step<Of, Loaded, Dequantized>(from, to, row(thread_), step, scales);
    }
  }

 private:
  static constexpr int own_steps = Config::steps * Dequantized.rows / core::warpgroup_threads;

  SB_INLINE void fetch(int block) {
    if constexpr (scales_elements(F)) {
      constexpr int count = Dequantized.columns / block_length(F);
      codes_ = scales_.template codes<count>(block * count);
    }
  }

  RowScales<F> scales_;
  int thread_;
  u32 codes_ = 0;
};

template <Config C>
SB_INLINE void dequantize_operands(const gemm::Params& p, Pipeline<C>& pipe, int thread) {
  using A = RowDequantizer<C.a_load(), C.a_tile(), C.gemm.a_blocks>;
  using B = RowDequantizer<C.rows_of(C.gemm.b, C.b_rows()), C.b_tile(), C.gemm.b_blocks>;
  constexpr int a_from = C.a_load_offset();
  constexpr int b_from = C.b_load_offset();
  constexpr int b_to = C.b_offset();
  const int column = pipe.rank() % C.pair_size * C.b_rows() + B::row(thread);
  PipelineState stage;
  pipe.follow([&](const Tile& tile, int k_blocks) {
    A a(RowScales<C.gemm.a_blocks>::of_a(p, tile, A::row(thread)), thread);
    B b(RowScales<C.gemm.b_blocks>::template of_b<C>(p, tile, column), thread);
    for (int block = 0; block < k_blocks; ++block) {
      transform_stage(pipe, stage, [&](int slot) {
        if constexpr (C.dequantizes_a()) a.dequantize(pipe.stage(slot) + a_from, pipe.stage(slot), block);
        b.dequantize(pipe.stage(slot) + b_from, pipe.stage(slot) + b_to, block);
      });
    }
  });
}

}  // namespace samebits::ops::gemm::sm100
