// The kernels of the built-in operators.
#pragma once

#include "ops/scan/gpu/block.cuh"
#include "ops/scan/gpu/monoids.cuh"

namespace samebits::ops::scan {

template <PrepareConfig C>
__global__ __launch_bounds__(prepare_threads) void scan_prepare(const __grid_constant__ Params params) {
  prepare<C.segments>(params);
}

template <Config C, class Monoid>
SB_INLINE void run_built_in(const Params& params) {
  using B = Block<Monoid, C.tiling, C.backward>;
  static_assert(B::shared.bytes() == C.shared().bytes());
  run_block<B>(params, Monoid{}, [&] { return Monoid::init(params); });
}

template <Config C>
__global__ __launch_bounds__(block_threads,
                             C.shared().blocks_per_sm()) void scan_tiles(const __grid_constant__ Params params) {
  if constexpr (C.keyed) {
    run_built_in<C, Keyed<C.arithmetic>>(params);
  } else {
    run_built_in<C, Plain<C.arithmetic>>(params);
  }
}

}  // namespace samebits::ops::scan
