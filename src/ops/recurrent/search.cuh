// Finds a block's tokens among packed sequences, whose lengths only the device knows. A whole warp makes each call.
#pragma once

#include "device/core/roles.cuh"
#include "ops/recurrent/spec.h"

namespace samebits::ops::recurrent {

struct TokenTile {
  Span span;
  int start;   // within the span
  int length;  // 0 for an unused number
};

/// The last packed span whose `start(index)` is at most `place`. Each round narrows the spans 32 times.
template <class Start>
SB_INLINE int search_spans(const Sequences& sequences, int place, Start start) {
  int index = 0;
  for (int left = sequences.spans(); left > 1;) {
    left = ceil_div(left, core::warp_threads);
    const int probe = index + core::lane_index() * left;
    const bool reached = probe < sequences.spans() && start(probe) <= place;
    index += (31 - __clz(static_cast<int>(__ballot_sync(core::all_lanes, reached) | 1))) * left;
  }
  return index;
}

/// The span that holds a row.
SB_INLINE int find_span(const Sequences& sequences, int row) {
  if (!sequences.packed) return row / sequences.tokens;
  return search_spans(sequences, row, [&](int index) { return sequences.boundary(index); });
}

/// The inverse of `Sequences::first_tile`.
SB_INLINE TokenTile find_tile(const Sequences& sequences, int tile, int size) {
  int index = 0;
  if (sequences.packed) {
    index = search_spans(sequences, tile, [&](int probe) { return sequences.first_tile(probe, size); });
  } else {
    index = sequences.tokens <= size ? tile : tile / ceil_div(sequences.tokens, size);
  }
  const Span span = sequences.span(index);
  const i64 start = i64{tile - sequences.first_tile(index, size)} * size;
  return {span, static_cast<int>(start), static_cast<int>(clamped<i64>(span.length - start, 0, size))};
}

/// The packed span that has `rank` others of at least `length` tokens before it and is that long itself, or −1.
SB_INLINE int find_long_span(const Sequences& sequences, int rank, int length) {
  for (int first = 0; first < sequences.spans(); first += core::warp_threads) {
    const int index = first + core::lane_index();
    const bool is_long =
        index < sequences.spans() && sequences.boundary(index + 1) - sequences.boundary(index) >= length;
    const u32 lanes = __ballot_sync(core::all_lanes, is_long);
    const u32 found = __ballot_sync(core::all_lanes, is_long && __popc(lanes & ~(~0U << core::lane_index())) == rank);
    if (found != 0) return first + __ffs(static_cast<int>(found)) - 1;
    rank -= __popc(lanes);
  }
  return -1;
}

}  // namespace samebits::ops::recurrent
