// A checked call of `rope_backward`, for both back ends.
#pragma once

#include "ops/rope/spec.h"
#include "ops/rows/common/chains.h"
#include "ops/rows/derivatives.h"

namespace samebits::ops::rope {

/// A *bundle* is up to this many neighbouring heads of one token, which share its sines. Bundles go to the chains of a
/// weight's gradient as a norm's rows do, and add their heads in order.
inline constexpr int bundle_heads = 4;

struct BackwardProblem {
  /// Turns the results' gradients back. Without norms, that is the whole backward pass.
  Problem reverse;
  View4 inputs[2];                       // q and k, if they were normalized
  rows::WeightGradient grad_weights[2];  // the planner sets their parts
  bool sums_weights = false;

  [[nodiscard]] constexpr int dim() const { return static_cast<int>(reverse.parts[0].in.shape[3]); }

  /// In one token, of q or of k.
  [[nodiscard]] constexpr int bundles(int which) const {
    return ceil_div(static_cast<int>(reverse.parts[which].in.shape[2]), bundle_heads);
  }
};

}  // namespace samebits::ops::rope
