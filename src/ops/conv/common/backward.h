// What the back ends of `causal_conv1d_backward` share.
//
// With z the sum before the activation, dx[t] = Σ weight[i] · dz[t + W − 1 − i], a chain of FMAs from +0 with i
// falling. A weight's gradient is a chain of FMAs over each tile of rows, and then `recurrent::Totals`. Tiles ignore
// where sequences begin, so the order depends on the number of rows alone.
#pragma once

#include "ops/conv/common/config.h"
#include "ops/recurrent/totals.h"

namespace samebits::ops::conv {

/// A call, after its checks.
struct Backward {
  Params forward;  // `out` is the output's gradient
  View4 dx;
  recurrent::Totals totals;  // of each column of the weight, and then of any bias

  static constexpr int tile_rows = 128;
};

/// A thread takes a few channels through a tile of rows.
struct BackwardConfig {
  DType x = DType::bf16;
  u8 width = 4;
  bool silu = false;
  u8 channels = 4;  // 4 where they are adjacent and aligned in x and both gradients, or else 1

  SB_KERNEL(conv::causal_conv1d_backward, "ops/conv/gpu/backward.cuh", x, width, silu, channels);

  static constexpr int stages = 3;
  static constexpr int blocks_per_sm = 4;
};

}  // namespace samebits::ops::conv
