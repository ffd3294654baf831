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
  using B = Block<Monoid, C.tiling, C.backward, C.portable, typename Plain<C.arithmetic>::In>;
  static_assert(B::shared.bytes() == C.shared().bytes());
  constexpr int budget_kib = C.portable ? portable_shared_kib : core::default_shared_kib;
  static_assert(core::fits_shared_memory<B::shared.bytes(), 1024 * budget_kib>());
  run_block<B>(params, Monoid{}, [&] { return Monoid::init(params); });
}

template <Config C>
__global__ __launch_bounds__(block_threads,
                             C.shared().blocks_per_sm()) void scan_tiles(const __grid_constant__ Params params) {
  if constexpr (C.keyed) {
    run_built_in<C, Keyed<C.on_stage()>>(params);
  } else {
    run_built_in<C, Plain<C.on_stage()>>(params);
  }
}

}  // namespace samebits::ops::scan
