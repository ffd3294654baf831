// Attention for Blackwell, dense and packed. Persistent blocks take the same items as Hopper's, 128 query rows at a
// time, and walk their key tiles last to first. rings.cuh lists who waits for whom.
//
// The producer warpgroup has the scheduler, load and MMA warps, and for MXFP8 one that copies block scales. The next
// warpgroup does the softmax, and the last the correction: it rescales and adds up the products with V.
#pragma once

#include "device/core/roles.cuh"
#include "ops/attention/common/load.cuh"
#include "ops/attention/common/scheduler.cuh"
#include "ops/attention/sm100/correction.cuh"
#include "ops/attention/sm100/mma.cuh"
#include "ops/attention/sm100/scales.cuh"
#include "ops/attention/sm100/softmax.cuh"

namespace samebits::ops::attention::sm100 {

/// The address that the allocation left in shared memory. The block has synchronized since.
template <Config C>
SB_INLINE u32 tmem_base(u32 shared) {
  ptx::tcgen05_fence_after_sync();
  return core::uniform(static_cast<int>(ptx::load_u32(shared + C.shared().tmem_address)));
}

template <Config C>
SB_INLINE void set_up(const Params& p, u32 shared) {
  if (threadIdx.x == 0) {
    if (p.k_view.data != nullptr) {
      ptx::prefetch(p.q);
      ptx::prefetch(p.k);
      ptx::prefetch(p.v);
    }
    Rings<C>(shared).init();
    ptx::mbarrier_init(shared + C.shared().masked_v_barrier, 1);
  }
  if constexpr (C.fp8()) {
    if (threadIdx.x < C.ones().bytes() / 16)
      ptx::fill_16_bytes(shared + C.shared().ones + threadIdx.x * 16, 0x38383838);
    ptx::fence_async_proxy();
  }
  if (core::warp_index() == 0) ptx::tmem_alloc<false>(shared + C.shared().tmem_address, core::tmem_columns);
  ptx::tcgen05_fence_before_sync();
}

template <Config C>
SB_INLINE void produce(const Params& p, u32 shared, int warp) {
  if (warp == 0) Scheduler<C, Rings<C>>(p, shared).run();
  if (warp == 1) TileLoader<C, Rings<C>>(p, shared).run();
  if (warp == 2) MmaWarp<C>(shared, tmem_base<C>(shared)).run();
  if constexpr (C.block_scaled()) {
    if (warp == 3) copy_scales<C>(p, shared);
  }
}

/// A warp reaches only its own quarter of TMEM's lanes, so both warpgroups have the rows in the same order.
template <Config C>
SB_INLINE void consume(const Params& p, u32 shared, int warp) {
  const int first_row = warp % C.row_warps * core::warp_threads;
  const int row = first_row + core::lane_index();
  Rings<C> rings(shared, tmem_base<C>(shared) + core::tmem_offset(first_row, 0));
  if (warp < C.row_warps) {
    rings.for_each_item([&](const Work& work) {
      if (!work.tiles.empty()) RowSoftmax<C>(p, rings, work, row).run(work.tiles);
    });
  } else {
    rings.for_each_item([&](const Work& work) { RowCorrection<C>(rings, shared, row).run(p, work); });
  }
}

template <Config C>
__global__ void __launch_bounds__(C.threads, 1) attention_sm100(const __grid_constant__ Params p) {
  static_assert(core::fits_shared_memory<C.shared().bytes, 1024 * C.shared_kib>());
  static_assert(core::descriptors_reach<scale_tile_offset<C>(C.scale_tiles())>());  // the last that an MMA reads
  static_assert(C.columns() <= core::tmem_columns);
  const u32 shared = ptx::shared_base();
  core::run_roles<C.producer_warps(), 2, 224>([&] { set_up<C>(p, shared); },
                                              [&](int warp) { produce<C>(p, shared, warp); },
                                              [&](int warp) { consume<C>(p, shared, warp); });
  leave_tmem();
  __syncthreads();
  if (core::warp_index() == 0) ptx::tmem_dealloc<false>(tmem_base<C>(shared), core::tmem_columns);
}

}  // namespace samebits::ops::attention::sm100
