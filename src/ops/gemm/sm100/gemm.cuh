// GEMM for Blackwell, dense or grouped. One thread issues the products of a block or of a pair, and their sums collect
// in tensor memory, over all of K in order. sm100_protocol.h has the roles, and what each waits for.
#pragma once

#include "ops/gemm/sm100/finish.cuh"
#include "ops/gemm/sm100/load.cuh"
#include "ops/gemm/sm100/prepare.cuh"

namespace samebits::ops::gemm::sm100 {

inline constexpr int loader_warp = 0;
inline constexpr int multiplier_warp = 1;  // which also owns the tensor memory

template <Config C>
SB_INLINE void set_up(const gemm::Params& p, const Machine<C>& m, u32 shared) {
  if (threadIdx.x == 0) {
    if (p.k_blocks > 0) {
      ptx::prefetch(p.a);
      ptx::prefetch(p.b);
      if constexpr (C.gemm.gated()) ptx::prefetch(p.up);
    }
    m.init();
  }
  if constexpr (C.paired()) ptx::cluster_sync();  // a pair allocates together, so both blocks must have started
  if (core::warp_index() == multiplier_warp) {
    ptx::tensor_allocate<C.paired()>(shared + C.shared().tensor_address, C.tensor_columns());
  }
  ptx::tensor_fence_before_sync();
}

template <Config C>
SB_INLINE void multiply_tiles(Machine<C>& m) {
  constexpr int tiles = C.scale_tiles();
  const u32 memory = m.tensor_memory();
  run_multiplier(m, [&](int slot, int buffer, bool accumulate) {
    if (!ptx::elect_one()) return;
    const u32 a = m.stage(slot);
    const u32 b = a + C.b_offset();
    const u32 scales = memory + (C.scales_column() + slot * C.stage_columns());
#pragma unroll
    for (int i = 0; i < 2 * tiles; ++i) {
      ptx::tensor_copy_scales<C.paired()>(scales + i * core::scale_tile_columns,
                                          core::scale_tile(a + C.scales_offset() + i * core::scale_tile_bytes));
    }
#pragma unroll
    for (int step = 0; step < Config::steps; ++step) {
      const u32 first_scale = step * C.mma().step_scales();
      const u32 of_a = scales + first_scale / 4 * core::scale_tile_columns;
      const core::SharedDescriptor b_step =
          C.gemm.b_transposed ? core::down_columns<C.b_tile()>(b, step) : core::along_rows<C.b_tile()>(b, step);
      ptx::tensor_mma<C.mma()>(memory + buffer * C.gemm.block_n, core::along_rows<C.a_tile()>(a, step), b_step,
                               accumulate || step > 0,
                               {of_a, of_a + tiles * core::scale_tile_columns, first_scale % 4, first_scale % 4});
    }
  });
}

template <Config C>
__global__ void __launch_bounds__(C.threads(), 1) gemm_sm100(const __grid_constant__ Params params) {
  const gemm::Params& p = params.gemm;
  const u32 shared = ptx::shared_base();
  Machine<C> m(shared);
  const auto produce = [&](int warp) { warp == loader_warp ? load_tiles<C>(params, m) : multiply_tiles<C>(m); };
  const auto consume = [&](int warp) {
    if constexpr (has_given_scale(C.gemm.out_format)) {
      // Under launch control, block 0 may never start.
      if (threadIdx.x == core::warpgroup_threads && (blockIdx.x == 0 || params.launch_control != 0)) {
        *p.out_scales.used = given_scale(p.out_scales);
      }
    }
    if (!C.prepared() || warp < finisher_warps) return finish_tiles<C>(p, m, shared, warp);
    const int thread = static_cast<int>(threadIdx.x % core::warpgroup_threads);
    if constexpr (C.native()) retile_scales<C>(p, m, thread);
    if constexpr (C.dequantizes_b()) dequantize_operands<C>(p, m, thread);
  };
  constexpr int registers = C.prepared() ? 144 : 224;
  core::run_roles<2, C.consumers(), registers>([&] { set_up<C>(p, m, shared); }, produce, consume);

  // No block may leave while another can still arrive at its barriers, or use the pair's tensor memory.
  ptx::tensor_fence_before_sync();
  ptx::cluster_sync();
  if (core::warp_index() == multiplier_warp) ptx::tensor_free<C.paired()>(m.tensor_memory(), C.tensor_columns());
}

}  // namespace samebits::ops::gemm::sm100
