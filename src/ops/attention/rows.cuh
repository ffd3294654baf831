// A thread holds two rows of each product, in the layout of a wgmma's sums.
#pragma once

#include "device/core/roles.cuh"
#include "ops/attention/config.h"

namespace samebits::ops::attention {

/// A thread's scores for one key tile: two rows of 32.
using Scores = float[key_tile / 2];

/// Which row a score or a sum belongs to: 0 for the thread's upper row, 1 for its lower.
constexpr int half_of(int index) { return index / 2 % 2; }

SB_INLINE float negative_infinity() { return __uint_as_float(0xff800000); }

/// Combines each of two values over the four lanes that share its row.
template <class Combine>
SB_INLINE void across_row(float (&values)[2], Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const float upper = __shfl_xor_sync(core::all_lanes, values[0], distance);
    const float lower = __shfl_xor_sync(core::all_lanes, values[1], distance);
    values[0] = combine(values[0], upper);
    values[1] = combine(values[1], lower);
  }
}

/// The token and head of each of a thread's two rows.
struct Rows {
  Range warp_tokens;
  int token[2];
  int head[2];

  SB_INLINE Rows(const Schedule& schedule, const Work& work, int warp) {
    const int first = work.first_token + schedule.tokens_in(warp * core::warp_rows);
    warp_tokens = {first, first + schedule.tokens_in(core::warp_rows)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = core::lane_index() / 4 + 8 * half;
      token[half] = first + schedule.tokens_in(row);
      head[half] = work.first_head + (row & ((1 << schedule.pack_log2) - 1));
    }
  }

  [[nodiscard]] SB_INLINE i64 offset(const View4& view, int batch, int half) const {
    return batch * view.stride[0] + token[half] * view.stride[1] + head[half] * view.stride[2];
  }
};

}  // namespace samebits::ops::attention
