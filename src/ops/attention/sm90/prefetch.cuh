// What a block prefetches under PDL, while the previous kernel drains.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/global.cuh"
#include "ops/attention/common/totals.cuh"

namespace samebits::ops::attention::sm90 {

/// Brings an item's first tiles to L2, which keeps DRAM busy between two kernels. Each thread of a warpgroup takes one
/// key of each tile. The page table may be stale, which costs only time.
template <Config C>
SB_INLINE void prefetch_guess(const Params& p, const Work& guess) {
  static_assert(key_tile == core::warpgroup_threads);
  constexpr int line_bytes = 128;
  const Range live = guess.sequence.visible_to_any(guess.sequence.queries);
#pragma unroll 1
  for (int tile = guess.tiles.end - 1; tile >= greater(guess.tiles.end - p.prefetch_tiles, guess.tiles.begin); --tile) {
    const int key = tile * key_tile + static_cast<int>(threadIdx.x % key_tile);
    if (!live.contains(key)) continue;
    const CacheSlot slot = p.pages.find(guess.kv_batch, key + guess.sequence.key_row);
    if (slot.page < 0) continue;
    const auto prefetch_row = [&](const View4& view) {
      const u8* row =
          static_cast<const u8*>(view.data) + offset_of(view, slot.page, slot.row, guess.kv_head) * size_of(C.k);
#pragma unroll 1
      for (int byte = 0; byte < view.shape[3] * size_of(C.k); byte += line_bytes) ptx::prefetch_to_l2(row + byte);
    };
    prefetch_row(p.k_view);
    if constexpr (!C.transposes_v()) prefetch_row(p.v_view);
  }
}

}  // namespace samebits::ops::attention::sm90
