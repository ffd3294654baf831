// The arithmetic of `route`, for both back ends.
//
// A sum over experts, or over the chosen ones, has a fixed order: term i belongs to strand i mod 32, each strand adds
// its terms in turn, and the strands are summed in a balanced tree.
#pragma once

#include "common/elementary.h"

namespace samebits::ops::route {

inline constexpr int strands = 32;
inline constexpr int max_experts = 1024;
inline constexpr int max_k = strands;
inline constexpr int max_groups = strands;

/// A `[tokens, columns]` array.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::f32;
  i64 row_stride = 0;
  i64 column_stride = 0;

  [[nodiscard]] constexpr i64 offset(i64 token, int column) const {
    return token * row_stride + column * column_stride;
  }
};

struct Problem {
  Rows logits;
  Rows weights;
  Rows ids;
  Vector bias;
  i64 tokens = 0;
  int experts = 0;
  int k = 0;
  int groups = 1;
  int top_groups = 1;
  bool sigmoid = false;
  bool normalize = false;
  float scale = 1;

  constexpr void store(i64 token, int place, float weight, int id) const {
    static_cast<float*>(weights.data)[weights.offset(token, place)] = weight;
    if (ids.dtype == DType::i64) {
      static_cast<i64*>(ids.data)[ids.offset(token, place)] = id;
    } else {
      static_cast<int*>(ids.data)[ids.offset(token, place)] = id;
    }
  }
};

/// Keys order as `top_k` orders values, with NaN above +∞ and −0 equal to +0. None is 0, which marks what is out of
/// play.
SB_EITHER_SIDE u32 key_of(float value) {
  if (value != value) return ~0U;
  const u32 bits = bits_of(value + 0.0F);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

SB_EITHER_SIDE float value_of(u32 key) { return float_of((key >> 31) != 0 ? key & 0x7FFFFFFF : ~key); }

SB_EITHER_SIDE float sigmoid(float logit) { return activation_steps::sigmoid(logit, 1); }
SB_EITHER_SIDE float softmax_term(float logit, float largest) { return elementary::exp(logit - largest); }

/// `sum` is over all experts for a softmax that is not normalized, and otherwise over the chosen ones.
SB_EITHER_SIDE float weight_of(const Problem& problem, float term, float sum) {
  const float weight = problem.sigmoid && !problem.normalize ? term : term / (sum + 1e-20F);
  return weight != weight ? float_of(elementary::nan_bits) : weight * problem.scale;
}

/// The backward pass reads the weights' gradients from `forward.weights`, and the ids.
struct BackwardProblem {
  Problem forward;
  Rows out;

  [[nodiscard]] constexpr int id(i64 token, int place) const {
    const Vector ids = {.data = forward.ids.data, .dtype = forward.ids.dtype};
    return static_cast<int>(clamped<i64>(ids.index_at(forward.ids.offset(token, place)), 0, forward.experts - 1));
  }

  [[nodiscard]] constexpr float grad(i64 token, int place) const {
    return static_cast<const float*>(forward.weights.data)[forward.weights.offset(token, place)];
  }

  /// Whether the weights are divided by a sum, and whether that is over all experts.
  [[nodiscard]] constexpr bool divides() const { return !forward.sigmoid || forward.normalize; }
  [[nodiscard]] constexpr bool sums_all() const { return !forward.sigmoid && !forward.normalize; }
};

/// `weighted` is the sum of the chosen experts' terms times their gradients.
SB_EITHER_SIDE float mean_gradient(const BackwardProblem& problem, float weighted, float sum) {
  return problem.divides() ? weighted / (sum + 1e-20F) : 0;
}

/// The gradient of a logit that has a part in the weights. `grad` is that of its own weight, or 0 if it has none.
SB_EITHER_SIDE float logit_gradient(const Problem& problem, float logit, float term, float sum, float grad,
                                    float mean) {
  const float of_log_term = weight_of(problem, term, sum) * (grad - mean);
  return problem.sigmoid ? of_log_term * sigmoid(-logit) : of_log_term;
}

}  // namespace samebits::ops::route
