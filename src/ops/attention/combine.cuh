// Folds the pieces of the rows that were spread over several blocks, in the order that one block would have.
#pragma once

#include "ops/attention/queue.cuh"
#include "ops/attention/totals.cuh"

namespace samebits::ops::attention {

/// Folds four columns of one row.
SB_INLINE RowTotals fold_pieces(const Slots& slots, int first_slot, int pieces, int column, float (&sums)[4]) {
  constexpr int batch = 16;  // loads in flight
  RowTotals totals;
#pragma unroll 1
  for (int first = 0; first < pieces; first += batch) {
    float4 values[batch];
    float4 added[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float* slot = slots[first_slot + lesser(first + i, pieces - 1)];
      values[i] = *reinterpret_cast<const float4*>(slot + column);
      added[i] = *reinterpret_cast<const float4*>(slot + slots.v_dim);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      // Past the last piece, folding nothing keeps the loop free of branches.
      const bool past = first + i >= pieces;
      const Merge merge(totals, past ? RowTotals{} : RowTotals{added[i].x, added[i].y, added[i].z});
      const float4 four = past ? float4{} : values[i];
      totals = merge.totals;
      sums[0] = merge(sums[0], four.x);
      sums[1] = merge(sums[1], four.y);
      sums[2] = merge(sums[2], four.z);
      sums[3] = merge(sums[3], four.w);
    }
  }
  return totals;
}

/// A warp takes 128 columns of a row at a time.
template <CombineConfig C>
__global__ void __launch_bounds__(C.warps* core::warp_threads, 3) combine(const __grid_constant__ CombineParams p) {
  ptx::allow_next_grid();
  ptx::wait_for_prior_grid();
  const Results& results = p.results;
  const int entries = p.sequences.count_with_padding();
  const int parts = ceil_div(p.slots.v_dim, C.warp_columns);
  const int tasks = p.queue.before[entries].spread_rows * parts;

#pragma unroll 1
  for (int task = static_cast<int>(blockIdx.x) * C.warps + core::warp_index(); task < tasks;
       task += static_cast<int>(gridDim.x) * C.warps) {
    const int place = find_entry(p.queue, entries, &Queue::Sums::spread_rows, task / parts);
    const Entry entry = p.queue.entries[place];
    const int row = task / parts - p.queue.before[place].spread_rows;
    const int batch = p.sequences.q_batch(entry.index);
    const int token = entry.sequence.rows.begin + row / p.heads.count;
    const int head = row % p.heads.count;
    const int column = task % parts * C.warp_columns + core::lane_index() * 4;
    const bool real = entry.sequence.queries.contains(token);

    float values[4] = {};
    const RowTotals totals = fold_pieces(p.slots, entry.first_slot + row * (entry.peeled + 1),
                                         real ? entry.peeled + 1 : 0, column % p.slots.v_dim, values);
    const Finish<C.fp8> finish(results, totals, real, head, p.heads.group.quotient(head));
    if (results.lse.data != nullptr && column == 0) {
      static_cast<float*>(results.lse.data)[offset_of(results.lse, batch, token, head)] = finish.lse;
    }
#pragma unroll
    for (float& value : values) value = finish.blank ? 0.0F : finish(value);
    measure_and_scale(results, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i >= results.out.shape[3]) continue;
      core::store_element<C.out>(results.out.data, offset_of(results.out, batch, token, head) + column + i, values[i]);
    }
  }
}

}  // namespace samebits::ops::attention
