// The two small kernels before the sweeps: each query row's statistics, and the gradient of the sinks.
#pragma once

#include "device/core/store.cuh"
#include "device/ptx/approximate.cuh"
#include "device/ptx/narrow.cuh"
#include "ops/attention_backward/common/config.h"

namespace samebits::ops::attention_backward {

/// Adds up `value` over each `Lanes` lanes.
template <int Lanes>
SB_INLINE float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) value += __shfl_xor_sync(core::all_lanes, value, distance);
  return value;
}

/// This lane's share of rowsum(dO ∘ O). A padded row's output is 0, and its gradient may hold anything.
template <DType Type>
SB_INLINE float partial_delta(const u16* out, const u16* grad, int dim, int lane) {
  constexpr int chunk = 8;
  float sum = 0;
  const auto add = [&](u32 out_bits, u32 grad_bits) {
    const float value = ptx::widen<Type>(out_bits);
    if (value != 0) sum = fmaf(value, ptx::widen<Type>(grad_bits), sum);
  };
#pragma unroll 1
  for (int d = lane * chunk; d + chunk <= dim; d += StatisticsConfig::team * chunk) {
    const uint4 a = *reinterpret_cast<const uint4*>(out + d);
    const uint4 b = *reinterpret_cast<const uint4*>(grad + d);
    const u32 pairs[4][2] = {{a.x, b.x}, {a.y, b.y}, {a.z, b.z}, {a.w, b.w}};
#pragma unroll
    for (const auto& words : pairs) {
      add(words[0], words[1]);
      add(words[0] >> 16, words[1] >> 16);
    }
  }
  if (const int d = dim / chunk * chunk + lane; d < dim) add(out[d], grad[d]);
  return sum;
}

template <StatisticsConfig C>
__global__ void __launch_bounds__(C.threads) attention_backward_statistics(const __grid_constant__ StatisticsParams p) {
  constexpr int teams = C.threads / C.team;
  ptx::pdl_wait_and_launch_dependents();
  if (blockIdx.x == 0 && threadIdx.x < sweeps) p.tickets[threadIdx.x] = 0;

  const int rows = p.statistics.tokens * p.heads.value();
  const int lane = static_cast<int>(threadIdx.x % C.team);
#pragma unroll 1
  for (i64 first = i64{blockIdx.x} * teams; first < rows; first += i64{gridDim.x} * teams) {
    const i64 own = first + threadIdx.x / C.team;
    const int number = static_cast<int>(lesser<i64>(own, rows - 1));
    const int token = p.heads.quotient(number);
    const int head = p.heads.remainder(number);
    const int batch = p.length.quotient(token);
    const int row = p.length.remainder(token);
    const auto elements = [&](const View4& view) {
      return static_cast<const u16*>(view.data) + offset_of(view, batch, row, head);
    };
    const auto number_in = [&](const View4& view) {
      return view.data == nullptr ? 0 : static_cast<const float*>(view.data)[offset_of(view, batch, row, head)];
    };

    const float lse = number_in(p.lse);
    const float grad_lse = number_in(p.grad_lse);
    const float delta = sum_of_lanes<C.team>(
        partial_delta<C.dtype>(elements(p.out), elements(p.grad_out), ptx::narrow(p.out.shape[3]), lane));
    if (lane == 0 && own < rows) {
      p.statistics.lse[p.statistics.index(batch, row, head)] = lse * log2_e;
      p.statistics.delta[p.statistics.index(batch, row, head)] = delta - grad_lse;
    }
  }
}

/// A sink's gradient is −Σ P δ over its head's rows, with the sink's own P. One block sums a head.
template <SinksConfig C>
__global__ void __launch_bounds__(C.threads) attention_backward_sinks(const __grid_constant__ SinksParams p) {
  static_assert(C.threads == core::warp_threads * core::warp_threads);
  __shared__ float of_warps[core::warp_threads];
  ptx::pdl_wait_and_launch_dependents();

  const int head = static_cast<int>(blockIdx.x);
  const float sink = core::read_float(p.sinks, head) * log2_e;
  float sum = 0;
#pragma unroll 4
  for (u32 token = threadIdx.x; token < p.statistics.tokens; token += C.threads) {
    const int index = p.statistics.index(0, static_cast<int>(token), head);
    const float lse = p.statistics.lse[index];
    const float delta = p.statistics.delta[index];
    if (!isinf(lse)) sum = fmaf(ptx::exp2(sink - lse), -delta, sum);
  }
  sum = sum_of_lanes<core::warp_threads>(sum);
  if (core::lane_index() == 0) of_warps[threadIdx.x / core::warp_threads] = sum;
  __syncthreads();
  sum = sum_of_lanes<core::warp_threads>(of_warps[core::lane_index()]);
  if (threadIdx.x == 0) {
    core::store_element<C.dtype>(const_cast<void*>(p.grad_sinks.data), head * p.grad_sinks.stride, sum);
  }
}

}  // namespace samebits::ops::attention_backward
