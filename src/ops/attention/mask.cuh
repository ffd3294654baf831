#pragma once

#include "device/core/roles.cuh"
#include "ops/attention/spec.h"

namespace samebits::ops::attention {

/// A thread's scores for one key tile, in the layout of a wgmma's sums: two rows of 32.
using Scores = float[key_tile / 2];

/// Which row a score or a sum belongs to: 0 for the thread's upper row, 1 for its lower.
constexpr int half_of(int index) { return index / 2 % 2; }

SB_INLINE float negative_infinity() { return __uint_as_float(0xff800000); }

/// Hides keys from a thread's two rows. Most tiles hide nothing from a whole warp, and are passed over.
class Mask {
 public:
  /// `sign` is that of the softmax's scale. The row maximum needs a positive scale, so any other sign goes into the
  /// scores here, which makes every tile an edge tile.
  SB_INLINE Mask(const Sequence& sequence, Range warp_tokens, const int (&tokens)[2], float sign)
      : visible_{sequence.visible(tokens[0]), sequence.visible(tokens[1])}, sign_(sign) {
    const Range all = sequence.visible_to_all(warp_tokens);
    if (sign == 1.0F && !all.empty()) clear_tiles_ = {ceil_div(all.begin, key_tile), all.end / key_tile};
  }

  SB_INLINE void apply(Scores& scores, int tile) const {
    if (__builtin_expect(clear_tiles_.contains(tile), true)) return;
    if (sign_ != 1.0F) {
#pragma unroll
      for (float& score : scores) score *= sign_;
    }
    const int origin = tile * key_tile + core::lane_index() % 4 * 2;
    u32 shown[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shown[half] = scores_before(visible_[half].end - origin) & ~scores_before(visible_[half].begin - origin);
    }
#pragma unroll
    for (int i = 0; i < key_tile / 2; ++i) {
      if ((shown[half_of(i)] & 1U << (i / 4 * 2 + i % 2)) == 0) scores[i] = negative_infinity();
    }
  }

 private:
  /// A bit for each of a row's 32 scores, in columns 0, 1, 8, 9, 16 and so on, that lies before `column`.
  static SB_INLINE u32 scores_before(int column) {
    const int count = greater((column >> 3) * 2 + lesser(column & 7, 2), 0);
    return __funnelshift_lc(0xffffffff, 0, count);
  }

  Range visible_[2];
  Range clear_tiles_;
  float sign_;
};

}  // namespace samebits::ops::attention
