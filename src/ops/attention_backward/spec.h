// What the back ends of attention's backward pass agree on. With P = exp(logits − lse) and δ = rowsum(dO ∘ O) − d lse:
//
//   dV = Pᵀ dO      dS = P ∘ (dO Vᵀ − δ)      dQ = scale · dS K      dK = scale · dSᵀ Q
//
// A *sweep* keeps some rows of one side (queries or keys) *resident*, and *streams* the rows of the other side past
// them. Each side has an x, which is Q or K, and a y, which is dO or V. So the scores are x xᵀ and dP is y yᵀ,
// whichever side is resident. One thread sums each element of a gradient, in an order that only its own sequence
// decides.
#pragma once

#include "ops/attention/spec.h"

namespace samebits::ops::attention_backward {

using attention::intersect;
using attention::Range;
using attention::Sequence;
using attention::Sequences;

inline constexpr float log2_e = 1.4426950408889634F;

/// The same batch with keys in the place of queries, so that `visible` gives the queries that see a key.
constexpr Sequences transposed(const Sequences& s) {
  return {.count = s.count,
          .q_rows = s.kv_rows,
          .kv_rows = s.q_rows,
          .left = s.right,
          .right = s.left,
          .bottom_right = s.bottom_right,
          .q_offsets = s.kv_offsets,
          .q_starts = s.kv_starts,
          .q_lens = s.kv_lens,
          .kv_offsets = s.q_offsets,
          .kv_starts = s.q_starts,
          .kv_lens = s.q_lens,
          .kv_positions = {}};
}

/// Drops the keys that no query sees, which may hold anything, and numbers the others from 0.
constexpr Sequence trimmed(const Sequence& s) {
  const Range seen = s.visible_to_any(s.queries);
  if (seen.empty()) return {s.rows, {}, {}, 0, {}};
  const Range window = {s.window.begin - seen.begin, s.window.end - seen.begin};
  return {s.rows, s.queries, {0, seen.size()}, s.key_row + seen.begin, window};
}

/// Whether a resident row meets any streamed one. If not, its gradients are 0 whatever it holds.
constexpr bool is_live(const Sequence& s, int row) { return s.queries.contains(row) && !s.visible(row).empty(); }

/// The first element of a row of `[B, S, H, D]`.
constexpr i64 offset_of(const View4& view, i64 batch, i64 row, i64 head) {
  return batch * view.stride[0] + row * view.stride[1] + head * view.stride[2];
}

/// What the sweeps need to know of each query row. Both arrays are `[H, B, S]`.
struct RowStatistics {
  float* lse = nullptr;  // in base 2
  float* delta = nullptr;
  int tokens = 0;  // B × S
  int length = 0;  // S

  [[nodiscard]] constexpr int index(int batch, int row, int head) const { return head * tokens + batch * length + row; }
};

}  // namespace samebits::ops::attention_backward
