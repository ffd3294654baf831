#pragma once

#include "ops/recurrent/packed.cuh"
#include "ops/recurrent/totals.h"

namespace samebits::ops::recurrent {

/// A block takes some adjacent columns, with a thread for each strand of each.
template <TotalsConfig C>
__global__ void __launch_bounds__(C.threads) add_partials(const __grid_constant__ Totals p) {
  __shared__ float sums[C.threads];
  const int thread = static_cast<int>(threadIdx.x);
  const int width = C.threads / p.strands;
  ptx::pdl_wait_and_launch_dependents();
  for (i64 first = i64{blockIdx.x} * width; first < p.columns(); first += i64{gridDim.x} * width) {
    const i64 column = lesser(first + thread % width, p.columns() - 1);
    float sum = 0;
#pragma unroll 8
    for (i64 tile = thread / width; tile < p.tiles; tile += p.strands) sum += p.of(tile, 0)[column];
    sums[thread] = sum;
    __syncthreads();
    if (thread < width && first + thread < p.columns()) {
      for (int strand = 1; strand < p.strands; ++strand) sum += sums[strand * width + thread];
      const Destination& to = p.to[column / p.length];
      Scalar::store(to.data, to.dtype, column % p.length * to.stride, sum);
    }
    __syncthreads();
  }
}

}  // namespace samebits::ops::recurrent
