#pragma once

#include "device/core/order.h"
#include "ops/rope/spec.h"

namespace samebits::ops::rope {

inline constexpr int threads = 128;
inline constexpr int run = 8;  // neighbouring channels in a lane

/// Some lanes of a warp share each head.
struct Config {
  DType x;
  DType cache;   // that of `x` if there is none
  u8 lanes;      // a power of 2
  bool aligned;  // every run moves in one access, and so do its partners
  bool interleaved;
  bool normalizes;

  SB_KERNEL(rope::rope, "ops/rope/gpu/rope.cuh", x, cache, lanes, aligned, interleaved, normalizes);

  SB_CONSTEVAL int heads_at_once() const { return threads / lanes; }
};

/// An item is a slice of one token's heads.
struct Params {
  Problem problem;
  u32 items = 0;
  int slice_heads = 0;
  core::Divisor slices;
  core::Divisor columns;  // S
  core::Divisor page;     // its length
};

}  // namespace samebits::ops::rope
