#pragma once

#include "ops/route/spec.h"

namespace samebits::ops::route {

inline constexpr int warps = 4;

/// A warp takes each token, and a lane holds one strand of its experts.
struct Config {
  DType logits;
  u8 held;  // experts in a lane: a power of 2
  bool sigmoid;

  SB_KERNEL(route::route, "ops/route/gpu/route.cuh", logits, held, sigmoid);
};

struct BackwardConfig {
  DType logits;
  DType out;

  SB_KERNEL(route::route_backward, "ops/route/gpu/backward.cuh", logits, out);
};

}  // namespace samebits::ops::route
