// Segments are computed from scratch and then folded, last to first. One that a row can't see changes nothing in it.
#pragma once

#include "device/ptx/approximate.cuh"
#include "device/ptx/shared.cuh"
#include "ops/attention/rows.cuh"

namespace samebits::ops::attention {

/// What goes with a row's sum of weighted values.
struct RowTotals {
  float reference = no_maximum;
  float exact = 0;    // Σ weights. In FP8 it serves the LSE alone.
  float rounded = 0;  // FP8 only: Σ weights as the tensor core saw them, so that rounding them all one way cancels
};

/// The sum over a thread's finished segments. It is touched once a segment, so its values live in shared memory, where
/// each thread reads only what it wrote.
template <int HeadDim>
class Fold {
 public:
  using Values = float[HeadDim / 2];

  SB_INLINE explicit Fold(u32 warp_memory) : address_(warp_memory + core::lane_index() * 16) {}

  /// Takes a finished segment. `values` is left alone, which spares the main loop a copy of every register.
  SB_INLINE void take(const Values& values, RowTotals (&totals)[2]) {
    if (empty_) {
#pragma unroll
      for (int i = 0; i < HeadDim / 2; i += 4) {
        // The additions let the sums stay in whatever registers suit the main loop.
        const float sums[4] = {values[i] + 0.0F, values[i + 1] + 0.0F, values[i + 2] + 0.0F, values[i + 3] + 0.0F};
        ptx::store_f32x4(address(i), sums);
      }
    } else {
      merge(values, totals, [&](int i, const float* sums) { ptx::store_f32x4(address(i), sums); });
    }
    totals_[0] = totals[0];
    totals_[1] = totals[1];
    empty_ = false;
  }

  /// Turns the last segment's `values` and `totals` into the whole row's.
  SB_INLINE void finish(Values& values, RowTotals (&totals)[2]) const {
    if (empty_) return;
    merge(values, totals, [&](int i, const float* sums) {
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = sums[j];
    });
  }

 private:
  [[nodiscard]] SB_INLINE u32 address(int i) const { return address_ + i * 4 * core::warp_threads; }

  /// Hands the merged values to `put`, four at a time.
  template <class Put>
  SB_INLINE void merge(const Values& values, RowTotals (&totals)[2], Put put) const {
    float old_factor[2];
    float new_factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotals& old = totals_[half];
      const RowTotals& added = totals[half];
      const float reference = fmaxf(old.reference, added.reference);
      old_factor[half] = ptx::exp2(old.reference - reference);
      new_factor[half] = ptx::exp2(added.reference - reference);
      totals[half] = {reference, __fmaf_rn(old.exact, old_factor[half], added.exact * new_factor[half]),
                      __fmaf_rn(old.rounded, old_factor[half], added.rounded * new_factor[half])};
    }
    // Loads go in batches, so that their latencies overlap.
    constexpr int batch = 32;
#pragma unroll
    for (int first = 0; first < HeadDim / 2; first += batch) {
      float sums[batch];
#pragma unroll
      for (int i = 0; i < batch; i += 4) ptx::load_f32x4(address(first + i), sums + i);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        sums[i] = __fmaf_rn(sums[i], old_factor[half_of(i)], values[first + i] * new_factor[half_of(i)]);
        if (i % 4 == 3) put(first + i - 3, sums + i - 3);
      }
    }
  }

  u32 address_;
  RowTotals totals_[2];
  bool empty_ = true;
};

}  // namespace samebits::ops::attention
