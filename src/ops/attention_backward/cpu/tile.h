// The CPU's inner step: one resident row meets one tile of streamed rows.
#pragma once

#include "ops/attention_backward/spec.h"

namespace samebits::ops::attention_backward {

using attention::max_head_dim;

inline constexpr int tile_rows = 64;

/// Streamed rows of x or y in FP32, both ways round. The gaps spread a column over the cache's sets.
struct Matrix {
  alignas(32) float rows[tile_rows][max_head_dim + 16];
  alignas(32) float columns[max_head_dim][tile_rows + 16];
};

struct Tile {
  Matrix x;
  Matrix y;
  float lse[tile_rows];  // of each pair's query, in base 2
  float delta[tile_rows];
};

struct ResidentRow {
  float x[max_head_dim];
  float y[max_head_dim];
  float grad_x[max_head_dim];  // before the scale
  float grad_y[max_head_dim];
};

struct StepRules {
  int x_dim;
  int y_dim;
  bool wants_grad_y;
  float scale;
  float softcap;  // 0: none
};

/// Adds the terms of the tile's rows in `visible`, one after another. No other row reaches the sums.
using Step = void(const StepRules& rules, const Tile& tile, Range visible, ResidentRow& row);

/// Two builds of step.h, with the same bits.
Step step_portable, step_avx2;

}  // namespace samebits::ops::attention_backward
