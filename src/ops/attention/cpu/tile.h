// The CPU's inner step: one query row takes one tile of keys.
#pragma once

#include "common/base.h"
#include "ops/attention/spec.h"

namespace samebits::ops::attention {

/// A softmax-weighted sum in progress. Every term is relative to 2^reference.
struct Partial {
  float reference = no_maximum;
  float divisor = 0;  // the sum of the weights: as rounded for FP8, and before rounding for 16 bits
  float mass = 0;     // the sum of the weights before rounding, for the LSE
  alignas(32) float out[max_head_dim] = {};
};

/// A tile of K and V in FP32. Value rows are padded with zeros to whole vectors. The gaps after the rows spread a
/// column over the cache's sets.
struct KeyTile {
  alignas(32) float k[max_head_dim][key_tile + 16];  // transposed
  alignas(32) float v[key_tile][max_head_dim + 16];
};

/// What is the same for every step of a row.
struct StepRules {
  int head_dim;
  int value_dim;
  bool capped;   // a logit, in base 2, is tanh(factor · q·k) · scale if so, and else factor · q·k · scale
  float factor;  // without a cap, just a sign
  float scale;   // positive, so that it keeps the order of scores, and keeps −inf

  bool fp8;
  float least_normal;  // of the type that weights are rounded to
  float rounder;       // 2^(23 − that type's fraction bits)
  float largest;       // its largest finite value
  float overflow;      // what it makes of a larger one
};

/// `scale` turns q·k into a natural logit, before any cap. A `softcap` of 0 is none.
StepRules step_rules(DType weights, int head_dim, int value_dim, float scale, float softcap);

/// Adds the keys in `visible`, which counts from the tile's start and is not empty. No other key reaches the result.
using Step = void(const StepRules& rules, const float* query, const KeyTile& tile, Range visible, Partial& partial);

/// Two builds of step.h, with the same bits.
Step step_portable, step_avx2;

}  // namespace samebits::ops::attention
