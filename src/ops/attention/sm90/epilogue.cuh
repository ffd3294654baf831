// The epilogue writes a warp's rows of the output, the LSE and amax, or under split-KV their partial results.
#pragma once

#include "device/core/store.cuh"
#include "ops/attention/common/totals.cuh"
#include "ops/attention/sm90/config.h"

namespace samebits::ops::attention::sm90 {

template <Config C>
SB_INLINE void write_results(const Params& p, float (&values)[C.v_dim / 2], const RowTotals (&totals)[2],
                             const Work& work, const Rows& rows, u32 staging) {
  const Results& results = p.results;
  Finish<C.fp8()> finish[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    finish[half] = finish_of<C.fp8()>(results, totals[half], rows.within(work.sequence.queries, half), rows.head[half],
                                      work.kv_head);
    if (C.lse && core::lane_index() % 4 == 0 && rows.within(work.sequence.rows, half)) {
      static_cast<float*>(results.lse.data)[offset_of(results.lse, work.q_batch, rows.token[half], rows.head[half])] =
          finish[half].lse;
    }
  }
#pragma unroll
  for (int i = 0; i < C.v_dim / 2; ++i) values[i] = finish[half_of(i)](values[i]);
  if (__any_sync(core::all_lanes, finish[0].blank || finish[1].blank)) {
#pragma unroll
    for (int i = 0; i < C.v_dim / 2; ++i) values[i] = finish[half_of(i)].blank ? 0.0F : values[i];
  }
  measure_and_scale(results, values);

  // The TMA unit stores whole warps' rows, and stops only at the tensor's end.
  const int end = work.sequence.rows.end;
  if (p.tma_store && work.pack_log2 == p.heads.exact_log2 &&
      (rows.warp_tokens.end <= end || end == p.sequences.q_rows)) {
    return core::store_by_tma<C.out_rows(), C.warp_bytes()>(
        values, staging, p.out, {work.q_batch, rows.warp_tokens.begin, work.heads.begin, 0});
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!rows.within(work.sequence.rows, half)) continue;
    core::store_row<C.out>(values, half, results.out.data,
                           offset_of(results.out, work.q_batch, rows.token[half], rows.head[half]),
                           static_cast<int>(results.out.shape[3]));
  }
}

template <Config C>
SB_INLINE void write_splits(const Params& p, const float (&values)[C.v_dim / 2], const RowTotals (&totals)[2],
                            const Work& work, const Rows& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!rows.within(work.sequence.queries, half)) continue;
    const int row = (rows.token[half] - work.sequence.rows.begin) * p.heads.count + rows.head[half];
    float* slot = p.slots[work.first_slot + row * work.splits];
#pragma unroll
    for (int j = 0; j < C.v_dim / 8; ++j) {
      reinterpret_cast<float2*>(slot)[4 * j + core::lane_index() % 4] = {values[4 * j + 2 * half],
                                                                         values[4 * j + 2 * half + 1]};
    }
    if (core::lane_index() % 4 == 0) {
      *reinterpret_cast<float4*>(slot + C.v_dim) = {totals[half].reference, totals[half].exact, totals[half].rounded,
                                                    0};
    }
  }
}

}  // namespace samebits::ops::attention::sm90
