// A measured scale takes two launches. The first leaves one maximum a block in the workspace, and every block of the
// second reduces those for itself, so nothing has to be cleared and no block waits for another.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/quantize/common/config.h"
#include "ops/quantize/gpu/packed_run.cuh"
#include "ops/quantize/spec.h"

namespace samebits::ops::quantize {

/// The largest `value` in the block, in every thread. A kernel calls it at most once.
SB_INLINE u32 block_max(u32 value) {
  static_assert(threads == 32 * 32);
  __shared__ u32 of_warp[32];
  value = __reduce_max_sync(~0U, value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, of_warp[threadIdx.x % 32]);
}

/// Calls `visit(run, elements)` for this thread's runs. It loads a batch before it visits any, to hide the latency.
template <DType From, class Visit>
SB_INLINE void for_each_run(const Walk& walk, const void* from, Visit visit) {
  constexpr int batch = From == DType::f32 ? 2 : ptx::on_blackwell ? 3 : 4;  // the most that fit the registers
  const i64 count = walk.runs(run_length);
  const i64 step = i64{gridDim.x} * threads;
  for (i64 first = i64{blockIdx.x} * threads + threadIdx.x; first < count; first += batch * step) {
    Run runs[batch];
    PackedRun<From> elements[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (first + i * step >= count) continue;
      runs[i] = walk.run(first + i * step, run_length);
      elements[i].load(from, runs[i].from, walk.inner().from_stride, runs[i].length);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (runs[i].length > 0) visit(runs[i], elements[i]);
    }
  }
}

template <MeasureConfig C>
__global__ void __launch_bounds__(threads) quantize_measure(const __grid_constant__ MeasureParams params) {
  ptx::pdl_wait_and_launch_dependents();
  u32 largest = 0;
  for_each_run<C.from>(params.walk, params.from, [&](const Run&, const PackedRun<C.from>& elements) {
#pragma unroll
    for (int i = 0; i < run_length; ++i) largest = greater(largest, finite_magnitude(__float_as_uint(elements[i])));
  });
  largest = block_max(largest);
  if (threadIdx.x == 0) params.maxima[blockIdx.x] = largest;
}

/// `from_amax` turns a measurement into a scale.
template <class Rule>
SB_INLINE float read_scale(const ScaleSource& source, Rule from_amax) {
  static_assert(max_blocks <= threads);
  if (source.maxima == nullptr) return source.on_device != nullptr ? *source.on_device : source.number;
  const u32 largest = block_max(static_cast<int>(threadIdx.x) < source.maxima_count ? source.maxima[threadIdx.x] : 0);
  return from_amax(__uint_as_float(largest));
}

template <GlobalScaleConfig C>
__global__ void __launch_bounds__(threads) quantize_global_scale(const __grid_constant__ GlobalScaleParams params) {
  ptx::pdl_wait_and_launch_dependents();
  const float scale = read_scale(params.scale, [](float amax) { return global_scale_for(amax); });
  if (threadIdx.x == 0) *params.out = scale;
}

template <ConvertConfig C>
__global__ void __launch_bounds__(threads) quantize_convert(const __grid_constant__ ConvertParams params) {
  ptx::pdl_wait_and_launch_dependents();
  const float scale = read_scale(params.scale, [](float amax) { return scale_for(amax, C.to); });
  if (params.scale_out != nullptr && blockIdx.x == 0 && threadIdx.x == 0) *params.scale_out = scale;

  for_each_run<C.from>(params.walk, params.from, [&](const Run& run, const PackedRun<C.from>& elements) {
    PackedRun<C.to> result;
    result.fill([&](int i) { return rescaled(elements[i], scale, C.to); });
    result.store(params.to, run.to, params.walk.inner().to_stride, run.length);
  });
}

}  // namespace samebits::ops::quantize
