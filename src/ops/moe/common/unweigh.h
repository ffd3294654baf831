// The backward pass from a pair's weighted result to its pre-activation z and its weight w.
//
// With h = activation(z), let d be the token's gradient times the expert's down matrix. Then w has the gradient d · h,
// and h has w d, so the expert's result itself is never needed. `moe_sum` is the case without an activation or a
// matrix. The dot product has a fixed order: run i of 8 columns belongs to strand i mod 32, each strand adds its terms
// in turn, and the strands are summed in a balanced tree.
#pragma once

#include "ops/moe/common/config.h"
#include "ops/rows/derivatives.h"

namespace samebits::ops::moe {

inline constexpr int strands = 32;
inline constexpr int run_columns = run_bytes / 2;
inline constexpr int unweigh_threads = 128;

/// A row of the factors by which the biases' gradients are products too: the pair's weight, and a run later a 1.
inline constexpr int factor_columns = 2 * run_columns;

struct UnweighConfig {
  DType type = DType::bf16;
  ActivationKind activation = ActivationKind::none;

  SB_KERNEL(moe::moe_unweigh, "ops/moe/gpu/unweigh.cuh", type, activation);
};

/// A matrix of the `Config`'s type, with stride 1 along its rows.
struct PairRows {
  void* data = nullptr;
  i64 stride = 0;
};

struct UnweighParams {
  Pairs pairs;  // the ids are read only for `down_bias`
  Slots weights;
  // Of each pair. Without it the pairs lie in order, `hidden` has a row for each token and is only read, and there are
  // no `factors`.
  const int* rows = nullptr;
  int columns = 0;  // of `hidden`
  Activation activation;
  PairRows hidden;              // comes as d, and leaves as w h, for the gradient of the down matrix
  PairRows preactivation;       // gates, and then up values
  PairRows grad_preactivation;  // in the order of the weights' rows, which may be interleaved
  PairRows factors;
  float* grad_weights = nullptr;  // [pairs]
  // A down bias, `[experts, width]`, continues the dot product with the token's gradient, a column to a strand.
  Slots down_bias;
  PairRows sorted_grad;
  int width = 0;
};

struct Unweighed {
  float hidden;
  rows::GatedGradients gradients;
};

/// One column. Only a gated kind reads `up`.
template <ActivationKind Kind>
SB_EITHER_SIDE Unweighed unweigh(const Activation& activation, float weight, float d, float gate, float up,
                                 float& dot) {
  Unweighed result = {};
  if constexpr (is_gated(Kind)) {
    result = {activate<Kind>(activation, gate, up), rows::activation_gradient<Kind>(activation, weight * d, gate, up)};
  } else {
    result = {activate<Kind>(activation, gate), {rows::activation_gradient<Kind>(activation, weight * d, gate), 0}};
  }
  dot = activation_steps::fused(d, result.hidden, dot);
  result.hidden *= weight;
  return result;
}

}  // namespace samebits::ops::moe
