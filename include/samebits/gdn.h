// Gated DeltaNet. docs/gdn.md has the details.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "samebits/call.h"
#include "samebits/sequences.h"
#include "samebits/tensor.h"

namespace samebits {

/// Overrides the planner on a GPU. 0 leaves the choice to it. No choice changes a result's bits.
struct GdnTuning {
  /// In `gdn_decode`, 2 spreads a head's state over twice as many blocks as 1, and 3 over half as many where V allows.
  int split = 0;
};

struct GdnOptions {
  /// `[HV]` each, in BF16, FP16 or FP32, and both or neither. With them `g` and `beta` are raw projections: the log
  /// decay is −exp(a_log) · softplus(g + dt_bias), and the step size is sigmoid(beta).
  std::optional<TensorView> a_log = std::nullopt;
  std::optional<TensorView> dt_bias = std::nullopt;
  SequenceOptions sequences = {};
  bool l2norm = true;                         ///< divides each q and k by sqrt(Σx² + 1e-6)
  std::optional<float> scale = std::nullopt;  ///< multiplies q; K^-½ by default
  GdnTuning tuning = {};
};

/// For each token in turn: S ← exp(g) · S, then S ← S + beta · (v − S k) kᵀ, then out = S q.
///
/// `q` and `k` are `[B, T, H, K]`, and `v` and `out` are `[B, T, HV, V]`: all BF16 or all FP16, with stride 1 on the
/// last axis. `g` and `beta` are `[B, T, HV]`, in BF16, FP16 or FP32. With `offsets` they all drop B. K and V are 64,
/// 128 or 256, and value head j reads key head j / (HV / H).
///
/// `state` is `[slots, HV, V, K]`, BF16 or FP32, and each of its rows is dense and starts on a multiple of 16 bytes. It
/// is rounded to its type after every token, so T tokens give the bits of T calls. The CPU returns the H100's bits.
Call gdn_decode_call(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                     const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                     const GdnOptions& options = {});
inline void gdn_decode(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                       const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                       const GdnOptions& options = {}, const Execution& execution = {}) {
  gdn_decode_call(q, k, v, g, beta, state, out, options).run(execution);
}

/// The same function, in chunks of 64 tokens on the tensor cores, and so with other bits. It takes no snapshots.
///
/// With an FP32 state, calls that cut a sequence at multiples of 64 give the bits of one call. The CPU returns the
/// H100's bits.
Call gdn_prefill_call(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                      const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                      const GdnOptions& options = {});
inline void gdn_prefill(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                        const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                        const GdnOptions& options = {}, const Execution& execution = {}) {
  gdn_prefill_call(q, k, v, g, beta, state, out, options).run(execution);
}

/// Receives the gradient of each input, in its shape. Those of `q`, `k` and `v` have their input's type, and dense rows
/// that start on multiples of 16 bytes. The others are BF16, FP16 or FP32, with any strides.
struct GdnGradients {
  MutableTensorView q;
  MutableTensorView k;
  MutableTensorView v;
  MutableTensorView g;
  MutableTensorView beta;
  std::optional<MutableTensorView> a_log = std::nullopt;  ///< given just if the options have `a_log`
  std::optional<MutableTensorView> dt_bias = std::nullopt;
};

/// The backward pass of `gdn_decode` and `gdn_prefill`. `grad` is the gradient of `out`, and follows its rules.
///
/// `state` holds what the sequences started from. It is a constant, and is only read: `update_state` has no effect, and
/// snapshots are refused. Padding gets 0. On a GPU the call needs a workspace.
Call gdn_backward_call(const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
                       const TensorView& g, const TensorView& beta, const TensorView& state,
                       const GdnGradients& gradients, const GdnOptions& options = {});
inline void gdn_backward(const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
                         const TensorView& g, const TensorView& beta, const TensorView& state,
                         const GdnGradients& gradients, const GdnOptions& options = {},
                         const Execution& execution = {}) {
  gdn_backward_call(grad, q, k, v, g, beta, state, gradients, options).run(execution);
}

/// Bytes of workspace that `gdn_prefill` needs. They depend on shapes and alignment, and on no index array's values.
/// `gdn_decode` needs none.
inline std::size_t gdn_prefill_workspace_bytes(const TensorView& q, const TensorView& k, const TensorView& v,
                                               const TensorView& g, const TensorView& beta,
                                               const MutableTensorView& state, const MutableTensorView& out,
                                               const GdnOptions& options = {}) {
  return gdn_prefill_call(q, k, v, g, beta, state, out, options).workspace_bytes();
}

/// Every kernel that this call may run at any batch size and length. No pointer is read; null counts as aligned.
inline std::vector<Kernel> gdn_decode_kernels(const TensorView& q, const TensorView& k, const TensorView& v,
                                              const TensorView& g, const TensorView& beta,
                                              const MutableTensorView& state, const MutableTensorView& out,
                                              const GdnOptions& options = {}) {
  return gdn_decode_call(q, k, v, g, beta, state, out, options).kernels();
}

inline std::vector<Kernel> gdn_prefill_kernels(const TensorView& q, const TensorView& k, const TensorView& v,
                                               const TensorView& g, const TensorView& beta,
                                               const MutableTensorView& state, const MutableTensorView& out,
                                               const GdnOptions& options = {}, std::string_view arch = default_arch) {
  return gdn_prefill_call(q, k, v, g, beta, state, out, options).kernels(arch);
}

}  // namespace samebits
