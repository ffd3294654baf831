// The head flags of a segmented scan: where rows, segments and keys start among a worker's positions.
//
// Worker w always holds the `run_length` positions from w × run_length, wherever segments start. So it holds the end of
// one run, which the worker before it may have begun, and the start of the next.
#pragma once

#include "ops/scan/gpu/stage.cuh"

namespace samebits::ops::scan {

struct Heads {
  int start = 0;  // of the row or segment that holds the worker's first position
  u32 later = 0;  // bit j − 1 is set if another starts at its position j
};
static_assert(run_length - 1 <= 32);

SB_INLINE Heads row_heads(int first, int length) {
  Heads heads = {.start = first - first % length};
  for (int j = heads.start + length - first; j < run_length; j += length) heads.later |= 1U << (j - 1);
  return heads;
}

SB_INLINE Heads segment_heads(int first, const Cuts& cuts, const TileRange& tile) {
  const i64 position = tile.begin + first;
  i64 index = cuts.after(position, tile.first_cut, tile.end_cut);
  Heads heads = {.start = index > tile.first_cut ? static_cast<int>(cuts[index - 1] - tile.begin) : 0};
  while (index < tile.end_cut) {
    const i64 j = cuts[index] - position;
    if (j >= run_length) break;
    const u32 bit = 1U << (j - 1);
    // A repeated cut may be the first of millions.
    index = (heads.later & bit) != 0 ? cuts.after(position + j, index, tile.end_cut) : index + 1;
    heads.later |= bit;
  }
  return heads;
}

/// Bit j is set if the key changes at the worker's position j. A warp reads its workers' keys together.
template <class B>
SB_INLINE u64 key_heads(const Params& params, const TileRange& tile) {
  const int lane = core::lane_index();
  const int warp_first = (worker_index() - lane) * run_length;
  u32* words = B::key_changes() + warp_first / 32;
  const i64 origin = params.layout.offset(in_keys, tile.row, tile.begin);
  with_offsets<B>(params, in_keys, tile.row, [&](auto offset_of) {
    const auto key = [&](int p) { return params.keys.index_at(origin + offset_of(lesser(p, tile.count - 1))); };
    i64 last = key(tile.begin > 0 ? warp_first - 1 : greater(warp_first - 1, 0));
    constexpr int in_flight = offset_of.in_flight > 1 ? 11 : 1;
#pragma unroll 1
    for (int word = 0; word < run_length; word += in_flight) {
      i64 keys[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) keys[i] = key(warp_first + 32 * (word + i) + lane);
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        // The last lane hands on its key of the word before.
        const i64 previous = __shfl_sync(core::all_lanes, lane == 31 ? last : keys[i], lane + 31);
        const u32 changes = __ballot_sync(core::all_lanes, keys[i] != previous);
        if (lane == 0) words[word + i] = changes;
        last = keys[i];
      }
    }
  });
  __syncwarp();
  return (u64{words[lane + 1]} << 32 | words[lane]) >> lane;
}

}  // namespace samebits::ops::scan
