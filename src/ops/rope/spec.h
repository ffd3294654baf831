// The arithmetic of `rope`, and a checked call, for both back ends.
#pragma once

#include "ops/rows/spec.h"

namespace samebits::ops::rope {

inline constexpr int max_dim = 256;
inline constexpr int run = 8;  // neighbouring channels in a lane of a GPU

/// The lanes that share a head are a power of 2.
constexpr int lanes_for(i64 dim) {
  int lanes = 1;
  while (i64{lanes} * run < dim) lanes *= 2;
  return lanes;
}

/// Each pair's turns for one position, as a fraction of 2^64. Its product with a position wraps to the angle exactly,
/// so a late position is as accurate as an early one.
struct Frequencies {
  u64 turns[max_dim / 2] = {};
  float magnitude = 1;  // the attention factor
};

struct Rotation {
  float cos;
  float sin;
};

/// `phase` is in turns, as a fraction of 2^64. The series are for what is left of the nearest quarter turn.
SB_EITHER_SIDE Rotation rotation_by(u64 phase, float magnitude) {
  using activation_steps::fused;
  using activation_steps::polynomial;
  const u64 quarters = (phase + (u64{1} << 61)) >> 62;
  const auto rest = static_cast<int>(static_cast<i64>(phase - (quarters << 62)) >> 30);
  const float x = static_cast<float>(rest) * (6.2831855F * 0x1p-34F);
  const float square = x * x;
  const float sin = fused(x * square, polynomial(square, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880), x);
  const float cos = polynomial(square, 1.0F, -0.5F, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);
  const float signed_magnitude = (quarters & 2) != 0 ? -magnitude : magnitude;
  if ((quarters & 1) != 0) return {sin * -signed_magnitude, cos * signed_magnitude};
  return {cos * signed_magnitude, sin * signed_magnitude};
}

/// What a channel that turns is paired with.
struct Pairing {
  int partner;
  int pair;       // the index of its frequency
  bool is_first;  // of its pair, and so takes the sine negated
};

constexpr Pairing pairing_of(int channel, int rotary_dim, bool interleaved) {
  if (interleaved) return {channel ^ 1, channel / 2, channel % 2 == 0};
  const int half = rotary_dim / 2;
  return channel < half ? Pairing{channel + half, channel, true} : Pairing{channel - half, channel - half, false};
}

SB_EITHER_SIDE float rotated(float own, float partner, float cos, float signed_sin) {
  return activation_steps::fused(own, cos, partner * signed_sin);
}

/// The heads of q, of k, or of v, which is only copied.
struct Heads {
  View4 in;   // [B, S, heads, D]
  View4 out;  // the same, or a cache of [pages, page, heads, D]
  Vector weight;
  Vector scale;   // of an FP8 cache, by head
  int first = 0;  // its first head's number among all
  bool cached = false;
};

/// An index for each token.
struct TokenIndices {
  Vector first_row;
  i64 row_stride = 0;

  [[nodiscard]] constexpr i64 at(int row, int column) const {
    return first_row.index_at(row * row_stride + column * first_row.stride);
  }
};

struct Problem {
  Heads parts[3];  // q, k and v
  int heads = 0;   // of all three
  TokenIndices positions;
  TokenIndices slots;
  i64 slot_count = 0;
  int rotary_dim = 0;
  bool interleaved = false;
  bool normalizes = false;
  float eps = 0;
  float weight_offset = 0;
  Frequencies frequencies;

  [[nodiscard]] constexpr i64 tokens() const { return parts[0].in.shape[0] * parts[0].in.shape[1]; }
  [[nodiscard]] constexpr bool has_cache() const { return parts[1].cached; }
};

/// Where a head's channels start, in elements.
constexpr i64 head_offset(const View4& view, i64 outer, i64 inner, int head) {
  return outer * view.stride[0] + inner * view.stride[1] + head * view.stride[2];
}

}  // namespace samebits::ops::rope
