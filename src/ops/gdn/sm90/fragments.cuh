// What the kernels that multiply with wgmma share.
#pragma once

#include "device/core/tile.cuh"
#include "ops/gdn/common/fragments.cuh"
#include "ops/gdn/sm90/config.h"

namespace samebits::ops::gdn::sm90 {

/// Clears the rows from `count` on, in adjacent tiles of tokens. Rows past a sequence's end belong to another, and a
/// NaN there would survive a factor of 0. That many consecutive threads call it, and meet at a named barrier.
template <int Threads>
SB_INLINE void clear_tail(u32 tiles, int bytes, int count, int barrier) {
#pragma unroll 1
  for (int byte = 16 * static_cast<int>(threadIdx.x % Threads); byte < bytes; byte += 16 * Threads) {
    if (byte / 128 % chunk_tokens >= count) ptx::fill_16_bytes(tiles + byte, 0);
  }
  ptx::fence_async_proxy();
  ptx::named_barrier_sync(barrier, Threads);
}

/// Waits for all but the last `Pending` groups of products. They include these results.
template <int Pending>
SB_INLINE void wait(auto&... results) {
  ptx::wgmma_wait<Pending>();
  (ptx::fence_operands(results), ...);
}

/// Fragments as the left operand of wgmma.
template <DType Type, int Steps = chunk_steps>
struct Fragments : gdn::Fragments<Type, Steps> {
  using gdn::Fragments<Type, Steps>::words;

  template <class Value>
  static SB_INLINE Fragments of(Value value) {
    return {gdn::Fragments<Type, Steps>::of(value)};
  }

  SB_INLINE void fence_operands() {
#pragma unroll
    for (auto& step : words) ptx::fence_operands(step);
  }

  /// Issues a warpgroup's sums (+)= this · b, where `b(step)` describes a step, and leaves the group open.
  template <bool Transposed = false, int Count, class Operand>
  SB_INLINE void start(float (&sums)[Count], Operand b, bool accumulate) {
    fence_operands();
    if (accumulate) ptx::fence_operands(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      ptx::wgmma<Type, Type, Transposed>(sums, words[step], b(step), accumulate || step > 0);
    }
  }

  /// Adds to sums that may still be running. These fragments must be older than the last `start`.
  template <bool Transposed = false, int Count, class Operand>
  SB_INLINE void finish(float (&sums)[Count], Operand b) const {
#pragma unroll
    for (int step = 0; step < Steps; ++step) ptx::wgmma<Type, Type, Transposed>(sums, words[step], b(step), true);
    ptx::wgmma_commit();
  }

  template <bool Transposed = false, int Count, class Operand>
  SB_INLINE void multiply(float (&sums)[Count], Operand b, bool accumulate) {
    start<Transposed>(sums, b, accumulate);
    ptx::wgmma_commit();
  }
};

}  // namespace samebits::ops::gdn::sm90
