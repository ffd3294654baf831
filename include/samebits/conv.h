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

/// Every kernel that this call may run at any batch size and length. No pointer is read; null counts as aligned.
inline std::vector<Kernel> causal_conv1d_kernels(const TensorView& x, const TensorView& weight,
                                                 const MutableTensorView& state, const MutableTensorView& out,
                                                 const CausalConv1dOptions& options = {}) {
  return causal_conv1d_call(x, weight, state, out, options).kernels();
}

}  // namespace samebits
