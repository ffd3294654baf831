// What a warp does with its rows after their tiles. The arithmetic is row.h's.
#pragma once

#include "device/core/store.cuh"
#include "ops/attention/common/config.h"
#include "ops/attention/common/rows.cuh"

namespace samebits::ops::attention {

/// Gathers a thread's two rows' totals. `lane_sums` are this lane's shares of the exact sums, which may be unwanted.
template <bool WithExact>
SB_INLINE void row_totals(const float (&reference)[2], const float (&lane_sums)[2], const float (&rounded)[2],
                          RowTotals (&totals)[2]) {
  float exact[2] = {};
  if constexpr (WithExact) {
    exact[0] = lane_sums[0];
    exact[1] = lane_sums[1];
    quad_reduce(exact, [](float a, float b) { return a + b; });
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) totals[half] = {reference[half], exact[half], rounded[half]};
}

template <bool Fp8>
SB_INLINE Finish<Fp8> finish_of(const Results& results, const RowTotals& row, bool real, int head, int kv_head) {
  const float sink = results.sinks ? core::read_float(results.sinks, head) : negative_infinity();
  return {row, real, sink, results.v_scale, kv_head};
}

/// Takes a warp's outputs into `amax`, and then applies `out_scale`.
template <int Count>
SB_INLINE void measure_and_scale(const Results& results, float (&values)[Count]) {
  if (results.amax != nullptr) {
    // Magnitudes order as their bits do, NaN highest, so an integer maximum serves, in any order.
    u32 highest = 0;
#pragma unroll
    for (const float value : values) highest = greater(highest, __float_as_uint(value) & 0x7fffffff);
    highest = __reduce_max_sync(core::all_lanes, highest);
    if (core::lane_index() == 0) atomicMax(reinterpret_cast<u32*>(results.amax), highest);
  }
  const float scale = results.out_scale_on_device != nullptr ? *results.out_scale_on_device : results.out_scale;
  if (scale != 1.0F) {
#pragma unroll
    for (float& value : values) value *= scale;
  }
}

}  // namespace samebits::ops::attention
