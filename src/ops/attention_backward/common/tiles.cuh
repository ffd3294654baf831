// The streamed tiles of an item. Here and in the rest of this folder, `C` is either back end's `Config`.
#pragma once

#include "device/core/roles.cuh"
#include "ops/attention_backward/common/config.h"

namespace samebits::ops::attention_backward {

SB_INLINE Range uniform(Range range) { return {core::uniform(range.begin), core::uniform(range.end)}; }

/// The heads whose tiles an item streams. A key's gradient sums over its group of query heads.
template <auto C>
SB_INLINE int streamed_heads(const ParamsOf<C>& p) {
  return C.keys_resident() ? p.group.value() : 1;
}

/// The tiles that any of these resident rows meets.
template <auto C>
constexpr Range tiles_seen_by(const Sequence& sequence, Range rows) {
  const Range seen = sequence.visible_to_any(rows);
  return seen.empty() ? Range{} : Range{seen.begin / C.tile_rows, ceil_div<int>(seen.end, C.tile_rows)};
}

/// Where a streamed row's number lies among its stage's. Of each 16 columns of a product a lane has 4, and they lie
/// together, for one load.
constexpr int statistic_place(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2; }

}  // namespace samebits::ops::attention_backward
