// The epilogue writes a warp's rows of the output, the LSE and amax.
#pragma once

#include "device/core/store.cuh"
#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/sm90/config.h"

namespace samebits::ops::attention::sm90 {

template <Config C>
SB_INLINE void write_results(const Params& p, float (&values)[C.v_dim / 2], const RowTotals (&totals)[2],
                             const Work& work, const Rows& rows, u32 staging) {
  const Results& results = p.results;
  finish_rows<C.fp8()>(results, values, totals, work, rows, C.lse);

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

}  // namespace samebits::ops::attention::sm90
