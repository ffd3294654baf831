// A sweep's unit of work: one slice of one head's state, which four warps hold as their sums.
#pragma once

#include "ops/gdn/common/fragments.cuh"
#include "ops/recurrent/packed.cuh"

namespace samebits::ops::gdn {

struct Slice {
  recurrent::Span span;
  int index = 0;  // of the span
  int head = 0;
  int first_row = 0;

  /// Reads the warp's rows from the sequence's slot.
  template <DType Type, int Count>
  SB_INLINE void load(float (&state)[Count], const recurrent::Sequences& sequences, int warp) const {
    for_own_pairs<Type, Count>(sequences, warp, [&](int i, const u8* from) {
      const auto pair = recurrent::Packed<Type, 2>::load(from);
      state[i] = pair[0];
      state[i + 1] = pair[1];
    });
  }

  template <DType Type, int Count>
  SB_INLINE void store(const float (&state)[Count], const recurrent::Sequences& sequences, int warp) const {
    for_own_pairs<Type, Count>(sequences, warp, [&](int i, u8* to) {
      recurrent::Packed<Type, 2>::of([&](int j) { return state[i + j]; }).store(to);
    });
  }

  /// Calls `visit(i, address)` for sum `i` and the next, in the sequence's slot.
  template <DType Type, int Count, class Visit>
  SB_INLINE void for_own_pairs(const recurrent::Sequences& sequences, int warp, Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u8* row = recurrent::at(sequences.state, span.slot, head, first_row + row_of(warp, 2 * half), size_of(Type));
#pragma unroll
      for (int i = 0; i < Count / 4; ++i) visit(4 * i + 2 * half, row + (column_of(0) + i64{8} * i) * size_of(Type));
    }
  }
};

/// Visits the block's items of a prefill, but for those that have no tokens.
template <class Source, class Visit>
SB_INLINE void for_each_slice(const PrefillParamsOf<Source>& p, Visit visit) {
  for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
    const Items::Place place = p.items.at(item);
    const recurrent::Span span = p.operands.sequences.span(place.outer);
    if (span.length > 0) visit(Slice{span, place.outer, place.head, place.part * slice_rows});
  }
}

}  // namespace samebits::ops::gdn
