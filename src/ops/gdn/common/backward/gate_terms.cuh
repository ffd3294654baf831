// From the terms of a chunk to the gradients of its gates.
//
// Token t's decay lies between each write before t and each read from t on. Its gradient is therefore the sum of the
// *reads* of the entering state from t on, the *writes* to the leaving state before t, what is *carried* from one state
// to the other, and the pairs of tokens j < t ≤ i. Those pairs are the rows from t on of a strictly lower matrix, less
// its *columns* from t on. Only that difference cancels, and both its sides add the same FP32 numbers.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/shared.cuh"
#include "ops/gdn/common/backward/config.h"

namespace samebits::ops::gdn::backward {

/// The sum over that many neighbouring lanes.
template <int Lanes>
SB_INLINE float sum_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) value += __shfl_xor_sync(core::all_lanes, value, distance);
  return value;
}

/// Adds a thread's columns over the warp's rows, and stores the 64 sums. Each round hands half of what a lane has left
/// to another, so lane l ends with columns 2l and 2l + 1.
SB_INLINE void store_column_sums(u32 to, float (&columns)[chunk_tokens / 4]) {
  const int lane = core::lane_index();
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int count = 8 >> round;
    const bool upper = (lane & 2 * count) != 0;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float low = columns[i];
      const float high = columns[i + count];
      columns[i] = (upper ? high : low) + __shfl_xor_sync(core::all_lanes, upper ? low : high, 2 * count);
    }
  }
  ptx::store_f32x2(to + 8 * lane, columns[0], columns[1]);
}

/// One warp adds up the `GateTerms`, with two tokens in a lane, and calls `write(token, gradients)`.
template <class Write>
SB_INLINE void add_gate_terms(u32 terms, Write write) {
  const int lane = core::lane_index();
  const auto add = [&](float (&sums)[2], int part, int vectors, float sign) {
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      float pair[2];
      ptx::load_f32x2(terms + part + i * GateTerms::vector_bytes + 8 * lane, pair);
      sums[0] += sign * pair[0];
      sums[1] += sign * pair[1];
    }
  };
  float reads[2] = {};
  float writes[2] = {};
  float beta[2] = {};
  add(reads, GateTerms::reads, 2, 1);
  add(reads, GateTerms::columns, GateTerms::warps, -1);
  add(writes, GateTerms::writes, 1, 1);
  add(beta, GateTerms::beta, 1, 1);
  float carried[core::warpgroup_warps];
  ptx::load_f32x4(terms + GateTerms::carried, carried);

  // Each lane starts from its neighbours' tokens, so these sums leave out its own.
  const auto from_above = [&](float value, int distance) {
    const float other = __shfl_down_sync(core::all_lanes, value, distance);
    return lane + distance < core::warp_threads ? other : 0;
  };
  const auto from_below = [&](float value, int distance) {
    const float other = __shfl_up_sync(core::all_lanes, value, distance);
    return lane >= distance ? other : 0;
  };
  float later = from_above(reads[0] + reads[1], 1);
  float earlier = from_below(writes[0] + writes[1], 1);
#pragma unroll
  for (int distance = 1; distance < core::warp_threads; distance *= 2) {
    later += from_above(later, distance);
    earlier += from_below(earlier, distance);
  }
  const float common = later + reads[1] + earlier + (carried[0] + carried[1] + carried[2] + carried[3]);
  write(2 * lane, Gates{common + reads[0], beta[0]});
  write(2 * lane + 1, Gates{common + writes[0], beta[1]});
}

}  // namespace samebits::ops::gdn::backward
