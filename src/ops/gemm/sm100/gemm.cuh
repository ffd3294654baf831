// GEMM for Blackwell, dense or grouped. One thread issues the MMAs of a block or of a CTA pair, which accumulate in
// TMEM over all of K, in order. protocol.h has the roles, and what each waits for.
#pragma once

#include "ops/gemm/sm100/epilogue.cuh"
#include "ops/gemm/sm100/load.cuh"
#include "ops/gemm/sm100/transform.cuh"

namespace samebits::ops::gemm::sm100 {

inline constexpr int load_warp = 0;
inline constexpr int mma_warp = 1;  // which also owns the TMEM

template <Config C>
SB_INLINE void set_up(const gemm::Params& p, const Pipeline<C>& pipe, u32 shared) {
  if (threadIdx.x == 0) {
    if (p.k_blocks > 0) {
      ptx::prefetch(p.a);
      ptx::prefetch(p.b);
      if constexpr (C.gemm.gated()) ptx::prefetch(p.up);
    }
    pipe.init();
  }
  if constexpr (C.paired()) ptx::cluster_sync();  // a pair allocates together, so both blocks must have started
  if (core::warp_index() == mma_warp) {
    ptx::tmem_alloc<C.paired()>(shared + C.shared().tmem_address, C.tmem_columns());
  }
  ptx::tcgen05_fence_before_sync();
}

template <Config C>
SB_INLINE void multiply_tiles(Pipeline<C>& pipe) {
  constexpr int tiles = C.scale_tiles();
  const u32 memory = pipe.tmem();
  run_mma_warp(pipe, [&](int slot, int buffer, bool accumulate) {
    if (!ptx::elect_one()) return;
    const u32 a = pipe.stage(slot);
    const u32 b = a + C.b_offset();
    const u32 scales = memory + (C.scales_column() + slot * C.stage_columns());
#pragma unroll
    for (int i = 0; i < 2 * tiles; ++i) {
      ptx::tmem_copy_scales<C.paired()>(scales + i * core::scale_tile_columns,
                                        core::scale_tile(a + C.scales_offset() + i * core::scale_tile_bytes));
    }
#pragma unroll
    for (int step = 0; step < Config::steps; step += C.mma().steps()) {
      const u32 first_scale = step * C.mma().step_scales();
      const u32 of_a = scales + first_scale / 4 * core::scale_tile_columns;
      const core::SharedDescriptor b_step =
          C.gemm.b_transposed ? core::mn_major<C.b_tile()>(b, step) : core::k_major<C.b_tile()>(b, step);
      ptx::tcgen05_mma<C.mma()>(memory + buffer * C.gemm.block_n, core::k_major<C.a_tile()>(a, step), b_step,
                                accumulate || step > 0,
                                {of_a, of_a + tiles * core::scale_tile_columns, first_scale % 4, first_scale % 4});
    }
  });
}

template <Config C>
__global__ void __launch_bounds__(C.threads(), 1) gemm_sm100(const __grid_constant__ Params params) {
  const gemm::Params& p = params.gemm;
  const u32 shared = ptx::shared_base();
  Pipeline<C> pipe(shared);
  // The load warp lets the next grid start, once it has its last tile.
  const auto produce = [&](int warp) {
    ptx::pdl_wait();
    warp == load_warp ? load_tiles<C>(params, pipe) : multiply_tiles<C>(pipe);
  };
  const auto consume = [&](int warp) {
    ptx::pdl_wait();
    if constexpr (has_given_scale(C.gemm.out_format)) {
      // Under launch control, block 0 may never start.
      if (threadIdx.x == core::warpgroup_threads && (blockIdx.x == 0 || params.launch_control != 0)) {
        *p.out_scales.used = given_scale(p.out_scales);
      }
    }
    if (!C.transforms() || warp < epilogue_warps) return run_epilogue_warp<C>(p, pipe, shared, warp);
    const int thread = static_cast<int>(threadIdx.x % core::warpgroup_threads);
    if constexpr (C.block_scaled()) retile_scales<C>(p, pipe, thread);
    if constexpr (C.dequantizes_b()) dequantize_operands<C>(p, pipe, thread);
  };
  constexpr int registers = C.transforms() ? 144 : 224;
  core::start_roles<2, C.consumers(), registers>([&] { set_up<C>(p, pipe, shared); }, produce, consume);

  // No block may leave while another can still arrive at its barriers, or use the pair's TMEM.
  ptx::tcgen05_fence_before_sync();
  ptx::cluster_sync();
  if (core::warp_index() == mma_warp) ptx::tmem_dealloc<C.paired()>(pipe.tmem(), C.tmem_columns());
}

}  // namespace samebits::ops::gemm::sm100
