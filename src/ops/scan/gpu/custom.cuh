// The kernel of samebits/scan.cuh, which nvcc compiles around a caller's operator.
#pragma once

#include "ops/scan/gpu/block.cuh"

namespace samebits::ops::scan {

/// Only code for Hopper has bulk copies and clusters. The host learns which code a GPU runs from the kernel's
/// attributes.
constexpr bool is_portable(int capability) { return capability != 90; }
inline constexpr bool compiles_portably = is_portable(ptx::capability);

/// Gives any operator an identity: the value that is absent. Blocks exchange it in whole words.
template <class T>
struct alignas(greater<int>(alignof(T), 4)) Maybe {
  T value;
  bool present;
};

template <class T, class Op>
struct Custom {
  using In = T;
  using Out = T;
  using Value = Maybe<T>;
  template <bool Portable>
  static constexpr SharedLayout shared = {sizeof(T), sizeof(T), sizeof(Value), Portable};
  static constexpr bool keyed = false;
  static constexpr bool exact = false;
  static constexpr bool takes_garbage = false;
  static constexpr int batch = sizeof(T) <= 8 ? 3 : 1;

  mutable Op op;

  [[nodiscard]] SB_INLINE static Value identity() { return {}; }
  SB_INLINE Value operator()(const Value& a, const Value& b) const {
    if (!a.present) return b;
    return {b.present ? static_cast<T>(op(a.value, b.value)) : a.value, true};
  }
  [[nodiscard]] SB_INLINE static Value read(const T& in) { return {in, true}; }
  [[nodiscard]] SB_INLINE T write(const Value& init, const Value& value) const { return (*this)(init, value).value; }
};

/// nvcc can't launch a kernel whose template argument is a struct, as `scan_prepare`'s is.
template <bool Segments>
__global__ __launch_bounds__(prepare_threads) void prepare_custom(const __grid_constant__ Params params) {
  prepare<Segments>(params);
}

/// Host code names both tilings, whatever the targets. It never launches portable code in clusters.
template <class T, class Op, Tiling TheTiling>
__global__
__launch_bounds__(block_threads, Custom<T, Op>::template shared<compiles_portably>.blocks_per_sm()) void scan_custom(
    const __grid_constant__ Params params, const Custom<T, Op> monoid, const Maybe<T> init) {
  if constexpr (!compiles_portably || TheTiling != Tiling::cluster) {
    run_block<Block<Custom<T, Op>, TheTiling, false, compiles_portably>>(params, monoid, [&] { return init; });
  }
}

}  // namespace samebits::ops::scan
