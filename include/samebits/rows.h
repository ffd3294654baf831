// Operators over the last axis. A row's bits depend on that row alone, and the CPU returns every GPU's.
//
// Values are BF16, FP16 or FP32, in any mix, and indices are int32 or int64. The last axis has stride 1 and at most
// 2^20 elements. The other axes have any strides that merge into three. Only the gradient of a norm's weight needs a
// workspace.
//
// A backward pass takes `grad`, the gradient of the forward result, and the forward input `x`. It writes the gradient
// of `x` to `out`, which may be any input that has its shape and type.
//
// Each `*_kernel` names the one kernel that a call runs, at any number of rows. It reads no pointer; null counts as
// aligned.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "samebits/activation.h"
#include "samebits/call.h"
#include "samebits/tensor.h"

namespace samebits {

/// One number for all rows, or a tensor that broadcasts to the input's shape less its last axis: FP32 for `float`, else
/// int32 or int64.
template <class Number>
using PerRow = std::variant<Number, TensorView>;

struct RmsNormOptions {
  std::optional<TensorView> weight = {};  ///< `[length]`
  float eps = 1e-6F;
  float weight_offset = 0;              ///< added to `weight`: 1 for zero-centred weights
  std::optional<TensorView> gate = {};  ///< in the shape of `x`; its SiLU multiplies the result
  /// In the shape of `x`. What is normalized is then x + residual, rounded to the residual's type.
  std::optional<TensorView> residual = {};
  /// Receives that sum, in that type. It may be `residual` or `x` itself.
  std::optional<MutableTensorView> residual_out = {};
};

/// out = x / sqrt(mean(x²) + eps) · (weight + weight_offset) · silu(gate). `out` may be `x` itself.
Call rms_norm_call(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options = {});
inline void rms_norm(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options = {},
                     const Execution& execution = {}) {
  rms_norm_call(x, out, options).run(execution);
}
inline Kernel rms_norm_kernel(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options = {}) {
  return rms_norm_call(x, out, options).kernels().front();
}

struct RmsNormBackwardOptions {
  std::optional<TensorView> weight = {};
  float eps = 1e-6F;
  float weight_offset = 0;
  std::optional<TensorView> gate = {};
  std::optional<TensorView> grad_residual = {};  ///< the gradient of `residual_out`, which is added to `out`
  /// `[length]`. Receives the sum over all rows, in an order that only the shape of `x` decides.
  std::optional<MutableTensorView> grad_weight = {};
  std::optional<MutableTensorView> grad_gate = {};  ///< comes with `gate`, in its shape and type
};

/// `x` is what was normalized. With a residual that is `residual_out`, and `out` is the gradient of both its terms.
Call rms_norm_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                            const RmsNormBackwardOptions& options = {});
inline void rms_norm_backward(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                              const RmsNormBackwardOptions& options = {}, const Execution& execution = {}) {
  rms_norm_backward_call(grad, x, out, options).run(execution);
}

/// Applies `function` with the arithmetic of `gemm`'s epilogue, to rows of up to 2^30 elements. A gated kind halves the
/// last axis. Under any other, `out` may be `x` itself.
Call activation_call(const TensorView& x, const MutableTensorView& out, const Activation& function);
inline void activation(const TensorView& x, const MutableTensorView& out, const Activation& function,
                       const Execution& execution = {}) {
  activation_call(x, out, function).run(execution);
}
OutputSpec activation_output(const TensorView& x, const Activation& function);
inline Kernel activation_kernel(const TensorView& x, const MutableTensorView& out, const Activation& function) {
  return activation_call(x, out, function).kernels().front();
}

Call activation_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                              const Activation& function);
inline void activation_backward(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                                const Activation& function, const Execution& execution = {}) {
  activation_backward_call(grad, x, out, function).run(execution);
}

struct SoftmaxOptions {
  PerRow<float> temperature = 1.0F;  ///< divides `x`. It is finite and not negative; 0 gives the limit
};

/// `out` may be `x` itself. A row with a NaN or +∞, or with nothing but −∞, gives NaN.
Call softmax_call(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options = {});
inline void softmax(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options = {},
                    const Execution& execution = {}) {
  softmax_call(x, out, options).run(execution);
}
inline Kernel softmax_kernel(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options = {}) {
  return softmax_call(x, out, options).kernels().front();
}

/// A row whose gradient is 0 gives 0, whatever it holds.
Call softmax_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                           const SoftmaxOptions& options = {});
inline void softmax_backward(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                             const SoftmaxOptions& options = {}, const Execution& execution = {}) {
  softmax_backward_call(grad, x, out, options).run(execution);
}

struct LogSoftmaxOptions {
  PerRow<float> temperature = 1.0F;
  /// Picks one entry of each row, so that `out` has no last axis. An index outside the row gives NaN.
  std::optional<TensorView> index = {};
};

Call log_softmax_call(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options = {});
inline void log_softmax(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options = {},
                        const Execution& execution = {}) {
  log_softmax_call(x, out, options).run(execution);
}
OutputSpec log_softmax_output(const TensorView& x, const LogSoftmaxOptions& options = {});
inline Kernel log_softmax_kernel(const TensorView& x, const MutableTensorView& out,
                                 const LogSoftmaxOptions& options = {}) {
  return log_softmax_call(x, out, options).kernels().front();
}

/// With an index, `grad` has one element for each row, or broadcasts to that. A row whose gradient is 0 gives 0,
/// whatever it and its index hold.
Call log_softmax_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                               const LogSoftmaxOptions& options = {});
inline void log_softmax_backward(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                                 const LogSoftmaxOptions& options = {}, const Execution& execution = {}) {
  log_softmax_backward_call(grad, x, out, options).run(execution);
}

/// The `k` largest entries of each row, largest first, for a `k` of up to 4096. Ties go to the lowest index, −0 ties
/// with +0, and NaN is above +∞. `values` has the type of `x`.
Call top_k_call(const TensorView& x, std::int64_t k, const MutableTensorView& values, const MutableTensorView& indices);
inline void top_k(const TensorView& x, std::int64_t k, const MutableTensorView& values,
                  const MutableTensorView& indices, const Execution& execution = {}) {
  top_k_call(x, k, values, indices).run(execution);
}
/// The shape and type of `values`. `indices` has that shape too.
OutputSpec top_k_output(const TensorView& x, std::int64_t k);
inline Kernel top_k_kernel(const TensorView& x, std::int64_t k, const MutableTensorView& values,
                           const MutableTensorView& indices) {
  return top_k_call(x, k, values, indices).kernels().front();
}

/// The filters apply in this order, each to the distribution that the last one left. Ties go to the lowest index.
struct SampleOptions {
  PerRow<float> temperature = 1.0F;              ///< 0 takes the most likely token
  PerRow<std::int64_t> top_k = std::int64_t{0};  ///< keeps this many tokens; 0 or less keeps all
  PerRow<float> top_p = 1.0F;                    ///< keeps the fewest tokens that have this much probability
  PerRow<float> min_p = 0.0F;                    ///< keeps tokens at least this likely, relative to the best
  /// FP32, in the shape of `tokens`. Receives what `log_softmax` gives each token at that temperature.
  std::optional<MutableTensorView> logprobs = {};
};

/// Draws a token from each row. The draw depends only on the row, its options, its seed and its position. A row whose
/// softmax is NaN gives −1, as does one whose `temperature`, `top_p` or `min_p` is out of range in a tensor.
Call sample_call(const TensorView& logits, const PerRow<std::int64_t>& seeds, const PerRow<std::int64_t>& positions,
                 const MutableTensorView& tokens, const SampleOptions& options = {});
inline void sample(const TensorView& logits, const PerRow<std::int64_t>& seeds, const PerRow<std::int64_t>& positions,
                   const MutableTensorView& tokens, const SampleOptions& options = {},
                   const Execution& execution = {}) {
  sample_call(logits, seeds, positions, tokens, options).run(execution);
}
/// int64, in the shape of `logits` less its last axis.
OutputSpec sample_output(const TensorView& logits);
inline Kernel sample_kernel(const TensorView& logits) {
  const OutputSpec tokens = sample_output(logits);
  return sample_call(logits, {}, {}, {nullptr, tokens.dtype, tokens.shape, logits.device}).kernels().front();
}

}  // namespace samebits
