// The warp that adds MXFP8's block scales to Q and to each stage of K. It reads them a byte at a time, so they may lie
// as the caller has them.
#pragma once

#include "ops/attention/common/totals.cuh"
#include "ops/attention/sm100/rings.cuh"

namespace samebits::ops::attention::sm100 {

/// A row's scales, the first in the low byte. A row outside the tensor is all zeros, so any finite scale suits it.
template <int Blocks>
SB_INLINE u32 scales_of_row(const View4& scales, int batch, int token, int head) {
  if (token < 0 || token >= scales.shape[1]) return 0;
  const u8* row = static_cast<const u8*>(scales.data) + offset_of(scales, batch, token, head);
  u32 word = 0;
#pragma unroll
  for (int block = 0; block < Blocks; ++block) word |= u32{row[block * scales.stride[3]]} << 8 * block;
  return word;
}

/// Writes a tile of `word(row)` into the ring's next stage. A lane has every 32nd row, and those lie side by side.
template <class Ring, class Word>
SB_INLINE void fill_scales(Ring& ring, u32 tile, Word word) {
  const int lane = core::lane_index();
  const u32 words[4] = {word(lane), word(lane + 32), word(lane + 64), word(lane + 96)};
  ring.wait_until_empty();
  ptx::store_u32x4(tile + core::scale_word_offset(lane), words);
  ptx::fence_async_proxy();
  ring.publish();
  ring.advance();
}

template <Config C>
SB_INLINE void copy_scales(const Params& p, u32 shared) {
  Rings<C> rings(shared);
  rings.for_each_item([&](const Work& work) {
    if (work.tiles.empty()) return;
    fill_scales(rings.q, shared + scale_tile_offset<C>(C.q_scales), [&](int index) {
      const Row row(work, index);
      return scales_of_row<C.key_steps()>(p.block_scales.q, work.q_batch, row.token, row.head);
    });
#pragma unroll 1
    for (int tile = work.tiles.end - 1; tile >= work.tiles.begin; --tile) {
      const int first = tile * key_tile + work.sequence.key_row;
      fill_scales(rings.k, shared + scale_tile_offset<C>(C.k_scales(rings.k.stage())), [&](int key) {
        return scales_of_row<C.key_steps()>(p.block_scales.k, work.kv_batch, first + key, work.kv_head);
      });
    }
  });
}

}  // namespace samebits::ops::attention::sm100
