// Joins the chains of a weight's gradient, as common/chains.h describes.
#pragma once

#include "ops/rows/common/chains.h"
#include "ops/rows/gpu/fragment.cuh"

namespace samebits::ops::rows {

/// The whole block joins its chains into its part. Each chain has left `width` sums in `sums`, in shared memory, which
/// is free again on return.
SB_INLINE void join_chains(float* sums, int chains, int width, float* part, int length) {
  const auto threads = static_cast<int>(blockDim.x);
  __syncthreads();
  for (int step = 1; step < chains; step *= 2) {
    for (auto i = static_cast<int>(threadIdx.x); i < chains / (2 * step) * width; i += threads) {
      const int left = i / width * 2 * step * width + i % width;
      sums[left] += sums[left + step * width];
    }
    __syncthreads();
  }
  for (auto column = static_cast<int>(threadIdx.x); column < length; column += threads) part[column] = sums[column];
  __syncthreads();
}

/// A lane has a column, and a warp some neighbouring parts, whose loads are all in flight at once.
template <JoinConfig C>
__global__ void __launch_bounds__(32 * C.warps) join_parts(const __grid_constant__ JoinParams params) {
  constexpr int in_warp = max_parts / C.warps;
  __shared__ float sums[C.warps][C.columns];
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const WeightGradient& weight = params.weights[blockIdx.x % params.count];
  const int column = static_cast<int>(blockIdx.x / params.count) * C.columns + lane;
  ptx::pdl_wait_and_launch_dependents();

  float terms[in_warp];
#pragma unroll
  for (int i = 0; i < in_warp; ++i) {
    const int part = warp * in_warp + i;
    terms[i] = part < params.parts && column < params.length ? weight.parts[part * params.length + column] : 0;
  }
  sums[warp][lane] = tree<in_warp>(Plus(), [&](int i) { return terms[i]; });
  __syncthreads();
  if (warp != 0 || column >= params.length) return;
  const float total = tree<C.warps>(Plus(), [&](int i) { return sums[i][lane]; }) + 0.0F;
  if (weight.dtype == DType::bf16) store_element<DType::bf16>(weight.data, column, total);
  if (weight.dtype == DType::f16) store_element<DType::f16>(weight.data, column, total);
  if (weight.dtype == DType::f32) store_element<DType::f32>(weight.data, column, total);
}

}  // namespace samebits::ops::rows
