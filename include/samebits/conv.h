// The short convolution in front of a Gated DeltaNet. docs/gdn.md has the details.
#pragma once

#include <optional>
#include <vector>

#include "samebits/activation.h"
#include "samebits/call.h"
#include "samebits/sequences.h"
#include "samebits/tensor.h"

namespace samebits {

struct CausalConv1dOptions {
  std::optional<TensorView> bias = std::nullopt;  ///< `[C]`, in BF16, FP16 or FP32
  Activation activation = {};                     ///< `none` or `silu`
  SequenceOptions sequences = {};
};

/// out[t, c] = activation(bias[c] + Σ weight[c, i] · x[t − W + 1 + i, c]), where `state` supplies what precedes x.
///
/// `x` and `out` are `[B, T, C]`, or `[T, C]` with `offsets`. `weight` is `[C, W]`, and W is 2, 3 or 4. `state` is
/// `[slots, C, W − 1]` or `[slots, C, W]`, and holds the last inputs, oldest first. `x`, `state` and `out` have one
/// type, and `weight` its own: BF16, FP16 or FP32. All may have any strides.
///
/// Calls that cut a sequence anywhere give the bits of one call. The CPU returns the H100's bits.
Call causal_conv1d_call(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                        const MutableTensorView& out, const CausalConv1dOptions& options = {});
inline void causal_conv1d(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                          const MutableTensorView& out, const CausalConv1dOptions& options = {},
                          const Execution& execution = {}) {
  causal_conv1d_call(x, weight, state, out, options).run(execution);
}

/// Receives the gradient of each input, in its shape and with any strides. That of `x` has its type, and the others are
/// BF16, FP16 or FP32.
struct CausalConv1dGradients {
  MutableTensorView x;
  MutableTensorView weight;
  std::optional<MutableTensorView> bias = std::nullopt;  ///< given just if the options have `bias`
};

/// The backward pass. `grad` is the gradient of `out`, in its shape and type.
///
/// `state` holds what preceded `x`. It is a constant, and is only read: `update_state` has no effect, and snapshots are
/// refused. Padding gets 0. On a GPU the call needs a workspace.
Call causal_conv1d_backward_call(const TensorView& grad, const TensorView& x, const TensorView& weight,
                                 const TensorView& state, const CausalConv1dGradients& gradients,
                                 const CausalConv1dOptions& options = {});
inline void causal_conv1d_backward(const TensorView& grad, const TensorView& x, const TensorView& weight,
                                   const TensorView& state, const CausalConv1dGradients& gradients,
                                   const CausalConv1dOptions& options = {}, const Execution& execution = {}) {
  causal_conv1d_backward_call(grad, x, weight, state, gradients, options).run(execution);
}

/// Every kernel that this call may run at any batch size and length. No pointer is read; null counts as aligned.
inline std::vector<Kernel> causal_conv1d_kernels(const TensorView& x, const TensorView& weight,
                                                 const MutableTensorView& state, const MutableTensorView& out,
                                                 const CausalConv1dOptions& options = {}) {
  return causal_conv1d_call(x, weight, state, out, options).kernels();
}

}  // namespace samebits
