// Joins the chains of a weight's gradient, as common/chains.h describes.
#pragma once

#include "ops/rows/common/chains.h"
#include "ops/rows/derivatives.h"
#include "ops/rows/gpu/team.cuh"

namespace samebits::ops::rows {

/// Every lane gets the balanced trees over its `Lanes` neighbours.
template <int Lanes>
SB_INLINE NormSums across_lanes(const NormSums& own) {
  return {butterfly<1, Lanes>(Plus(), [&](int) { return own.squares; }),
          butterfly<1, Lanes>(Plus(), [&](int) { return own.products; })};
}

/// The whole block joins its chains into its part. Each chain has left `width` sums in `sums`, in shared memory, which
/// is free again on return.
SB_INLINE void join_chains(float* sums, int chains, int width, float* part, int length) {
  __syncthreads();
  for (auto column = static_cast<int>(threadIdx.x); column < length; column += static_cast<int>(blockDim.x)) {
    for (int step = width; step < chains * width; step *= 2) {
      for (int left = column; left < chains * width; left += 2 * step) sums[left] += sums[left + step];
    }
    part[column] = sums[column];
  }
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
  const float total = tree<C.warps>(Plus(), [&](int i) { return sums[i][lane]; });
  if (weight.dtype == DType::bf16) store_element<DType::bf16>(weight.data, column, total);
  if (weight.dtype == DType::f16) store_element<DType::f16>(weight.data, column, total);
  if (weight.dtype == DType::f32) store_element<DType::f32>(weight.data, column, total);
}

}  // namespace samebits::ops::rows
