// Rotary position embeddings (RoPE). docs/rope.md has the details.
#pragma once

#include <cstdint>
#include <optional>

#include "samebits/call.h"
#include "samebits/tensor.h"

namespace samebits {

/// How a model's context was stretched by `Rotary::factor`.
enum class RopeScaling : unsigned char {
  none,
  linear,  ///< every frequency is divided by it
  llama3,  ///< slow ones are, fast ones are not, and those between are blended by their number of turns
  yarn,    ///< the same, but blended by their index
};

/// Pair i of a head's first `dim` channels turns by base^(−2i / dim) radians for each position, before any scaling.
struct Rotary {
  int dim = 0;  ///< even; 0 rotates nothing
  double base = 10000;
  bool interleaved = false;  ///< channel 2i pairs with 2i + 1. Otherwise channel i pairs with i + dim / 2.
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  std::int64_t original_length = 0;  ///< of the context before it was stretched, for `llama3` and `yarn`
  /// A pair that makes fewer turns than this in the original length is slow: `low_freq_factor` or `beta_slow`.
  double slow_turns = 1;
  /// One that makes more is fast: `high_freq_factor`, 4 by default, or `beta_fast`, 32 by default.
  std::optional<double> fast_turns = std::nullopt;
  bool truncate = true;  ///< `yarn` rounds the blended range outward to whole pairs
  /// Multiplies the rotated channels. By default it is 1, and under `yarn` 1 + 0.1 ln(factor).
  std::optional<double> attention_factor = std::nullopt;

  friend bool operator==(const Rotary&, const Rotary&) = default;
};

/// Where `rope` puts each token's key and value.
struct RopeCache {
  TensorView v;  ///< in the shape of `k`, with its own head dimension
  /// `[pages, page, Hkv, D]`, in the type of `k` or in FP8. A plain cache has a page for each sequence.
  MutableTensorView keys;
  MutableTensorView values;
  /// int32 or int64, in the shape of `positions`: page × the page's length + row. One outside the cache is skipped. No
  /// two tokens may name the same slot.
  TensorView slots;
  std::optional<TensorView> key_scale = std::nullopt;  ///< of an FP8 cache: one FP32, or `[Hkv]`; 1 by default
  std::optional<TensorView> value_scale = std::nullopt;
};

struct RopeOptions {
  /// `[D]` each, in BF16, FP16 or FP32, and both or neither. Each head first goes through `rms_norm` with them.
  std::optional<TensorView> q_weight = std::nullopt;
  std::optional<TensorView> k_weight = std::nullopt;
  float eps = 1e-6F;
  float weight_offset = 0;
  /// Exactly one of these two receives the rotated keys.
  std::optional<MutableTensorView> k_out = std::nullopt;
  std::optional<RopeCache> cache = std::nullopt;
};

/// Normalizes each head of `q` and `k`, rotates it by its token's position, and writes the cache, in one launch.
///
/// `q` is `[B, S, H, D]` or `[T, H, D]`, BF16 or FP16, with D up to 256. `k` has its own number of heads. `positions`
/// is int32 or int64, and broadcasts to the axes before the heads. Every last axis has stride 1. A head's bits depend
/// only on that head and its position, and the CPU returns every GPU's.
Call rope_call(const TensorView& q, const TensorView& k, const TensorView& positions, const Rotary& rotary,
               const MutableTensorView& q_out, const RopeOptions& options);
inline void rope(const TensorView& q, const TensorView& k, const TensorView& positions, const Rotary& rotary,
                 const MutableTensorView& q_out, const RopeOptions& options, const Execution& execution = {}) {
  rope_call(q, k, positions, rotary, q_out, options).run(execution);
}

/// What the backward pass needs if the heads went through norms.
struct RopeNorms {
  TensorView q;  ///< the inputs of `rope`
  TensorView k;
  TensorView q_weight;
  TensorView k_weight;
  float eps = 1e-6F;
  float weight_offset = 0;
  /// `[D]` each, with stride 1, and both or neither. They receive sums in an order that only the shapes decide.
  std::optional<MutableTensorView> grad_q_weight = std::nullopt;
  std::optional<MutableTensorView> grad_k_weight = std::nullopt;
};

/// From the gradients of the results of `rope` without a cache, to those of `q` and `k` in `q_out` and `k_out`. Only
/// the weights' gradients need a workspace.
Call rope_backward_call(const TensorView& grad_q, const TensorView& grad_k, const TensorView& positions,
                        const Rotary& rotary, const MutableTensorView& q_out, const MutableTensorView& k_out,
                        const std::optional<RopeNorms>& norms = std::nullopt);
inline void rope_backward(const TensorView& grad_q, const TensorView& grad_k, const TensorView& positions,
                          const Rotary& rotary, const MutableTensorView& q_out, const MutableTensorView& k_out,
                          const std::optional<RopeNorms>& norms = std::nullopt, const Execution& execution = {}) {
  rope_backward_call(grad_q, grad_k, positions, rotary, q_out, k_out, norms).run(execution);
}

}  // namespace samebits
