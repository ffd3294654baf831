// From a warp's folded sums to its rows of the output, the LSE and amax.
#pragma once

#include "device/core/store.cuh"
#include "device/ptx/approximate.cuh"
#include "ops/attention/config.h"
#include "ops/attention/fold.cuh"
#include "ops/attention/rows.cuh"
#include "ops/attention/softmax.cuh"

namespace samebits::ops::attention {

template <Config C>
class Epilogue {
 public:
  using Values = float[C.head_dim / 2];

  SB_INLINE Epilogue(const Params& p, u32 staging)
      : p_(p),
        staging_(staging),
        v_scale_(p.v_scale ? *p.v_scale : 1.0F),
        out_scale_(p.out_scale_on_device ? *p.out_scale_on_device : p.out_scale) {}

  SB_INLINE void finish(Values& values, const RowTotals (&totals)[2], const Work& work, const Rows& rows) const {
    bool blank[2];
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotals& row = totals[half];
      const float weights = C.fp8() ? row.rounded : row.exact;
      blank[half] = weights == 0.0F || !work.sequence.queries.contains(rows.token[half]);
      const float sink = p_.sinks ? core::read_float(p_.sinks, rows.head[half]) : negative_infinity();
      const float max = fmaxf(row.reference, sink * log2_e);
      const float shrink = ptx::exp2(row.reference - max);
      const float sink_weight = ptx::exp2(sink * log2_e - max);
      factor[half] = shrink * ptx::reciprocal(__fmaf_rn(weights, shrink, sink_weight)) * v_scale_;
      if (C.lse && core::lane_index() % 4 == 0 && rows.token[half] < p_.sequences.q_rows) {
        const float lse = (max + ptx::log2(__fmaf_rn(row.exact, shrink, sink_weight))) * ln_2;
        static_cast<float*>(p_.lse.data)[rows.offset(p_.lse, work.batch, half)] = blank[half] ? sink : lse;
      }
    }

    // Adding +0 gives every zero one sign, whatever number of unseen tiles it went through.
#pragma unroll
    for (int i = 0; i < C.head_dim / 2; ++i) values[i] = __fmaf_rn(values[i], factor[half_of(i)], 0.0F);
    if (__any_sync(core::all_lanes, blank[0] || blank[1])) {
#pragma unroll
      for (int i = 0; i < C.head_dim / 2; ++i) values[i] = blank[half_of(i)] ? 0.0F : values[i];
    }
    if (p_.amax != nullptr) record_amax(values);
    if (out_scale_ != 1.0F) {
#pragma unroll
      for (int i = 0; i < C.head_dim / 2; ++i) values[i] *= out_scale_;
    }
    store(values, work, rows);
  }

 private:
  /// Magnitudes order as their bits do, NaN highest, so an integer maximum serves, in any order.
  SB_INLINE void record_amax(const Values& values) const {
    u32 highest = 0;
#pragma unroll
    for (int i = 0; i < C.head_dim / 2; ++i) highest = greater(highest, __float_as_uint(values[i]) & 0x7fffffff);
    highest = __reduce_max_sync(core::all_lanes, highest);
    if (core::lane_index() == 0) atomicMax(reinterpret_cast<u32*>(p_.amax), highest);
  }

  SB_INLINE void store(const Values& values, const Work& work, const Rows& rows) const {
    if constexpr (C.tma_store) {
      core::store_by_tma<C.out_rows(), C.warp_fold_bytes()>(values, staging_, p_.out,
                                                            {work.batch, rows.warp_tokens.begin, work.first_head, 0});
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (rows.token[half] >= p_.sequences.q_rows) continue;
        core::store_row<C.out>(values, half, p_.out_view.data, rows.offset(p_.out_view, work.batch, half),
                               static_cast<int>(p_.out_view.shape[3]));
      }
    }
  }

  const Params& p_;
  u32 staging_;
  float v_scale_;
  float out_scale_;
};

}  // namespace samebits::ops::attention
