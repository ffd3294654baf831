// From a warp's sums to its results, or under split-KV to its partial results.
#pragma once

#include "ops/attention/common/totals.cuh"

namespace samebits::ops::attention {

/// Turns `values` into the output before its rounding, and takes care of the LSE and amax.
template <bool Fp8, int Count>
SB_INLINE void finish_rows(const Results& results, float (&values)[Count], const RowTotals (&totals)[2],
                           const Work& work, const Rows& rows, bool writes_lse) {
  Finish<Fp8> finish[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    finish[half] =
        finish_of<Fp8>(results, totals[half], rows.within(work.sequence.queries, half), rows.head[half], work.kv_head);
    if (writes_lse && core::lane_index() % 4 == 0 && rows.within(work.sequence.rows, half)) {
      static_cast<float*>(results.lse.data)[offset_of(results.lse, work.q_batch, rows.token[half], rows.head[half])] =
          finish[half].lse;
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = finish[half_of(i)](values[i]);
  if (__any_sync(core::all_lanes, finish[0].blank || finish[1].blank)) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = finish[half_of(i)].blank ? 0.0F : values[i];
  }
  measure_and_scale(results, values);
}

/// Where a `Team` of warps shares the rows, its members take the columns 16 at a time, in turn.
template <int Team = 1, int Count>
SB_INLINE void write_splits(const Params& p, const float (&values)[Count], const RowTotals (&totals)[2],
                            const Work& work, const Rows& rows, int member = 0) {
  constexpr int v_dim = 2 * Count * Team;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!rows.within(work.sequence.queries, half)) continue;
    const int row = (rows.token[half] - work.sequence.rows.begin) * p.heads.count + rows.head[half];
    float* slot = p.slots[work.first_slot + row * work.splits];
#pragma unroll
    for (int j = 0; j < Count / 4; ++j) {
      const int pair = 8 * (j / 2 * Team + member) + j % 2 * 4;
      reinterpret_cast<float2*>(slot)[pair + core::lane_index() % 4] = {values[4 * j + 2 * half],
                                                                        values[4 * j + 2 * half + 1]};
    }
    if (member == 0 && core::lane_index() % 4 == 0) {
      *reinterpret_cast<float4*>(slot + v_dim) = {totals[half].reference, totals[half].exact, totals[half].rounded, 0};
    }
  }
}

}  // namespace samebits::ops::attention
