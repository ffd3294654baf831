// A unit of work of the second kernel: one slice of one head, through a sequence in one direction.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/gdn/common/backward/config.h"

namespace samebits::ops::gdn::backward {

struct Pass {
  recurrent::Span span;
  int first_tile;
  int head;
  int slice;
  bool reverse;

  /// Calls `visit(chunk)` in the sweep's order.
  template <class Visit>
  SB_INLINE void for_each_chunk(Visit visit) const {
    const int chunks = ceil_div(span.length, chunk_tokens);
#pragma unroll 1
    for (int i = 0; i < chunks; ++i) visit(reverse ? chunks - 1 - i : i);
  }
};

/// The items are spans, value heads, and slices in both directions.
template <class Source, class Visit>
SB_INLINE void for_each_pass(const ParamsOf<Source>& p, Visit visit) {
  const recurrent::Sequences& sequences = p.operands.sequences;
  for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
    const Items::Place place = p.items.at(item);
    const recurrent::Span span = sequences.span(place.outer);
    if (span.length == 0 || span.padding()) continue;
    visit(Pass{span, sequences.first_tile(place.outer, chunk_tokens), place.head, place.part / 2, place.part % 2 == 1});
  }
}

}  // namespace samebits::ops::gdn::backward
