#pragma once

#include "ops/attention/config.h"
#include "ops/attention/rows.cuh"

namespace samebits::ops::attention {

/// Hides keys from a thread's two rows. Only edge tiles pay for it: the others hide nothing from the whole warp.
class Mask {
 public:
  /// `sign` is that of the softmax's scale. The row maximum needs a positive scale, so any other sign goes into the
  /// scores here, which makes every tile an edge tile.
  SB_INLINE Mask(const Schedule& schedule, const Work& work, int warp, float sign)
      : schedule_(schedule), work_(work), warp_(warp), sign_(sign) {
    const Range all = work.sequence.visible_to_all(Rows(schedule, work, warp).warp_tokens);
    if (sign == 1.0F && !all.empty()) clear_tiles_ = {ceil_div(all.begin, key_tile), all.end / key_tile};
  }

  SB_INLINE void apply(Scores& scores, int tile) const {
    if (clear_tiles_.contains(tile)) return;
    if (sign_ != 1.0F) {
#pragma unroll
      for (int i = 0; i < key_tile / 2; ++i) scores[i] *= sign_;
    }
    const Rows rows(schedule_, work_, warp_);
    const int origin = tile * key_tile + core::lane_index() % 4 * 2;
    u32 shown[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range visible = work_.sequence.visible(rows.token[half]);
      shown[half] = scores_before(visible.end - origin) & ~scores_before(visible.begin - origin);
    }
    // A row at a time, so that one instruction can move several bits to predicates.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        if ((shown[half] & 1U << bit) == 0) scores[bit / 2 * 4 + half * 2 + bit % 2] = negative_infinity();
      }
    }
  }

 private:
  /// A bit for each of a row's 32 scores, in columns 0, 1, 8, 9, 16 and so on, that lies before `column`.
  static SB_INLINE u32 scores_before(int column) {
    const int count = greater((column >> 3) * 2 + lesser(column & 7, 2), 0);
    return __funnelshift_lc(0xffffffff, 0, count);
  }

  const Schedule& schedule_;
  const Work& work_;
  int warp_;
  float sign_;
  Range clear_tiles_;
};

}  // namespace samebits::ops::attention
