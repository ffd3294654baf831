// Where the sequences of a recurrent operator have their tokens and states. Both back ends follow these rules, which
// keep every access inside the tensors whatever the index arrays hold.
#pragma once

#include "common/base.h"

namespace samebits::ops::recurrent {

/// The address of an element. Unsigned words make the cheapest products on a GPU.
constexpr u8* at(const View4& view, i64 i0, u32 i1, u32 i2, int element_bytes) {
  return static_cast<u8*>(view.data) +
         (i0 * view.stride[0] + i1 * view.stride[1] + i2 * view.stride[2]) * element_bytes;
}

/// Tokens `first` to `first + length` of one `batch` entry: a sequence, or rows that belong to none.
struct Span {
  u32 batch = 0;
  int first = 0;
  int length = 0;
  int sequence = 0;
  i64 slot = -1;
  bool has_state = false;

  [[nodiscard]] constexpr bool padding() const { return slot < 0; }
};

struct Sequences {
  int count = 0;
  int tokens = 0;  // of each dense sequence, or of all packed ones
  bool packed = false;
  bool update_state = true;
  Vector offsets;
  Vector slots;
  Vector has_state;
  View4 state;  // the slot comes first

  int snapshot_steps = 0;
  View4 snapshots;        // the sequence comes first; or `state`, under `snapshot_slots`
  i64 step_stride = 0;    // of `snapshots`
  Vector snapshot_slots;  // along the sequences
  i64 slots_step_stride = 0;

  /// Packed tokens have a span of padding before the first sequence, and one after the last.
  [[nodiscard]] constexpr int spans() const { return packed ? count + 2 : count; }

  /// The tokens of all spans. A token's *row* is its place among them.
  [[nodiscard]] constexpr int rows() const { return packed ? tokens : count * tokens; }
  [[nodiscard]] constexpr int first_row(const Span& span) const {
    return static_cast<int>(span.batch) * tokens + span.first;
  }

  /// Where a packed span begins. `index` may be `spans()`.
  [[nodiscard]] constexpr int boundary(int index) const {
    if (index == 0 || index == spans()) return index == 0 ? 0 : tokens;
    return static_cast<int>(clamped<i64>(offsets.index_at((index - 1) * offsets.stride), 0, tokens));
  }

  [[nodiscard]] constexpr Span span(int index) const {
    Span span = {.batch = static_cast<u32>(index), .length = tokens, .sequence = index};
    if (packed) {
      const int first = boundary(index);
      span = {.first = first, .length = greater(boundary(index + 1) - first, 0), .sequence = index - 1};
      if (span.sequence < 0 || span.sequence == count) return span;
    }
    const i64 slot = slots.index_or(span.sequence, span.sequence);
    span.has_state = has_state.dtype == DType::boolean
                         ? static_cast<const u8*>(has_state.data)[span.sequence * has_state.stride] != 0
                         : has_state.index_or(span.sequence, 1) != 0;
    span.slot = in_pool(slot) ? slot : -1;
    return span;
  }

  [[nodiscard]] constexpr i64 snapshot_slot(int sequence, int step) const {
    return snapshot_slots.index_at(sequence * snapshot_slots.stride + step * slots_step_stride);
  }

  /// Where the state after token `step` goes, or null. Its elements have the strides of `snapshots`.
  [[nodiscard]] constexpr u8* snapshot(int sequence, int step, int element_bytes) const {
    if (step >= snapshot_steps) return nullptr;
    if (!snapshot_slots) return at(snapshots, sequence, 0, 0, element_bytes) + step * step_stride * element_bytes;
    const i64 slot = snapshot_slot(sequence, step);
    return in_pool(slot) ? at(snapshots, slot, 0, 0, element_bytes) : nullptr;
  }

  // Spans are cut into tiles of `size` tokens, from their own starts. Tiles are numbered without a prefix sum, at the
  // price of at most one unused number for each packed span.

  [[nodiscard]] constexpr i64 tiles(int size) const {
    return packed ? i64{tokens} / size + spans() : i64{count} * ceil_div(tokens, size);
  }

  [[nodiscard]] constexpr int first_tile(int index, int size) const {
    return packed ? boundary(index) / size + index : index * ceil_div(tokens, size);
  }

 private:
  [[nodiscard]] constexpr bool in_pool(i64 slot) const { return slot >= 0 && slot < state.shape[0]; }
};

}  // namespace samebits::ops::recurrent
