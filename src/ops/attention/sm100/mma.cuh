// The MMA warp issues every product. It runs a tile ahead with the scores, so that the softmax never waits for them.
#pragma once

#include "ops/attention/common/scheduler.cuh"
#include "ops/attention/sm100/rings.cuh"

namespace samebits::ops::attention::sm100 {

template <Config C>
class MmaWarp {
 public:
  SB_INLINE MmaWarp(u32 shared, u32 tmem) : rings_(shared, tmem), shared_(shared), tmem_(tmem) {}

  SB_INLINE void run() {
    rings_.for_each_item([&](const Work& work) {
      const Range tiles = work.tiles;
      if (tiles.empty()) return;
      rings_.q.wait_until_full();
      if constexpr (C.block_scaled()) {
        ptx::tcgen05_fence_after_sync();
        if (ptx::elect_one()) copy_scales(C.q_scales);
      }
      for_each_tile<C>(
          tiles, [&](int tile) { multiply_keys(tile == tiles.begin); }, [&](int /*tile*/) { multiply_values(); });
      rings_.q.advance();
    });
    // Nobody else waits for the last commits to these rings, and they must land before the block exits.
    rings_.q.drain();
    rings_.k.drain();
    rings_.v.drain();
    rings_.weights.drain();
  }

 private:
  [[nodiscard]] SB_INLINE u32 scales_address(int tile) const {
    return tmem_ + (C.scales_column() + tile * core::scale_tile_columns);
  }

  /// A product waits for the copies before it. The products that read the last scales here have ended, or their stage
  /// could not have been filled again.
  SB_INLINE void copy_scales(int tile) const {
    ptx::tmem_copy_scales<false>(scales_address(tile), core::scale_tile(shared_ + scale_tile_offset<C>(tile)));
  }

  SB_INLINE void multiply_keys(bool ends_item) {
    rings_.k.wait_until_full();
    rings_.scores.wait_until_empty();
    ptx::tcgen05_fence_after_sync();
    if (ptx::elect_one()) {
      const int k_scales = C.k_scales(rings_.k.stage());
      if constexpr (C.block_scaled()) copy_scales(k_scales);
#pragma unroll
      for (int step = 0; step < C.key_steps(); step += C.times_keys().steps()) {
        const u32 block = C.block_scaled() ? step : 0;
        const ptx::TmemScales scales = {scales_address(C.q_scales), scales_address(k_scales), block, block};
        ptx::tcgen05_mma<C.times_keys()>(rings_.scores.address(), core::k_major<C.q_tile()>(rings_.q.address(), step),
                                         core::k_major<C.k_stage()>(rings_.k.address(), step), step > 0, scales);
      }
      ptx::tcgen05_commit<false>(rings_.scores.full_barrier());
      ptx::tcgen05_commit<false>(rings_.k.empty_barrier());
      if (ends_item) ptx::tcgen05_commit<false>(rings_.q.empty_barrier());
    }
    rings_.scores.advance();
    rings_.k.advance();
  }

  /// Each tile's product starts from zero.
  SB_INLINE void multiply_values() {
    rings_.v.wait_until_full();
    rings_.weights.wait_until_full();
    rings_.product.wait_until_empty();
    ptx::tcgen05_fence_after_sync();
    if (ptx::elect_one()) {
      const auto weights = [&](int step) { return rings_.weights.address() + step * core::mma_step_bytes / 4; };
#pragma unroll
      for (int step = 0; step < C.value_steps(); step += C.times_values().steps()) {
        ptx::tcgen05_mma<C.times_values()>(rings_.product.address(), weights(step),
                                           core::mn_major<C.v_stage()>(rings_.v.address(), step), step > 0);
      }
      if constexpr (C.fp8()) {
#pragma unroll
        for (int step = 0; step < C.value_steps(); step += C.times_ones().steps()) {
          ptx::tcgen05_mma<C.times_ones()>(tmem_ + C.ones_column(), weights(step),
                                           core::k_major<C.ones()>(shared_ + C.shared().ones, step), step > 0);
        }
      }
      ptx::tcgen05_commit<false>(rings_.product.full_barrier());
      ptx::tcgen05_commit<false>(rings_.weights.empty_barrier());
      ptx::tcgen05_commit<false>(rings_.v.empty_barrier());
    }
    rings_.product.advance();
    rings_.weights.advance();
    rings_.v.advance();
  }

  Rings<C> rings_;
  u32 shared_;
  u32 tmem_;
};

}  // namespace samebits::ops::attention::sm100
