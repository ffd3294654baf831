#pragma once

#include <cstddef>
#include <vector>

#include "samebits/gemm.h"

namespace samebits {

/// Which rows of `a` meet which matrix of `b`.
struct RowGroups {
  /// `[E + 1]`, int32 or int64, on the operands' device: group g has the rows from `offsets[g]` up to `offsets[g + 1]`.
  /// Each is held to [0, rows], and a group that would end before it starts is empty. What a row holds that falling
  /// offsets put in two places is not specified.
  TensorView offsets;
  /// The result is +0 in the rows before the first offset and from the last one on. If false, a plain `out` is left
  /// alone there, and a quantized one is either left alone or zeroed.
  bool zero_rest = true;
};

/// For each group g, its rows of `out` = `gemm` of its rows of `a [rows, K]` and `b[g]`, bit for bit. `b` is
/// `[E, N, K]`, with E from 1 to 1024.
///
/// Formats and options are those of `gemm`. Besides, the bias may be `[E, N]`, and the scale of an `fp8_tensor` `b` or
/// the global scale of an `nvfp4` one may be `[E]`. The host never reads the offsets of a GPU call.
Call grouped_gemm_call(const Operand& a, const Operand& b, const RowGroups& groups, const MutableTensorView& out,
                       const GemmOptions& options = {});
inline void grouped_gemm(const Operand& a, const Operand& b, const RowGroups& groups, const MutableTensorView& out,
                         const GemmOptions& options = {}, const Execution& execution = {}) {
  grouped_gemm_call(a, b, groups, out, options).run(execution);
}

// These answer as their namesakes for `gemm` do.

OutputSpec grouped_gemm_output(const Operand& a, const Operand& b, const GemmOptions& options = {});

OutputSpec grouped_gemm_out_scales(const Operand& a, const Operand& b, const GemmOptions& options);

inline std::size_t grouped_gemm_workspace_bytes(const Operand& a, const Operand& b, const RowGroups& groups,
                                                const MutableTensorView& out, const GemmOptions& options = {}) {
  return grouped_gemm_call(a, b, groups, out, options).workspace_bytes();
}

inline std::vector<Kernel> grouped_gemm_kernels(const Operand& a, const Operand& b, const RowGroups& groups,
                                                const MutableTensorView& out, const GemmOptions& options = {},
                                                std::string_view arch = default_arch) {
  return grouped_gemm_call(a, b, groups, out, options).kernels(arch);
}

struct WeightGradientOptions {
  float alpha = 1.0F;
  std::optional<TensorView> residual = std::nullopt;  ///< `[E, N, K]`, with stride 1 along K. It may be `out`.
  GemmTuning tuning = {};
};

/// The gradient of `b` in a grouped product: out[g] = alpha · gradᵀ a + residual[g], over the rows of group g.
///
/// `grad` is `[rows, N]` and `a` is `[rows, K]`, in one 16-bit type, and `offsets` is as in `RowGroups`. `out` is
/// `[E, N, K]` in BF16, FP16 or FP32, with stride 1 along K. A matrix has the bits of `gemm` on its group's rows alone,
/// and no other row is read. The gradient of `a` is `grouped_gemm(grad, bᵀ)`.
Call grouped_gemm_weight_backward_call(const TensorView& grad, const TensorView& a, const TensorView& offsets,
                                       const MutableTensorView& out, const WeightGradientOptions& options = {});
inline void grouped_gemm_weight_backward(const TensorView& grad, const TensorView& a, const TensorView& offsets,
                                         const MutableTensorView& out, const WeightGradientOptions& options = {},
                                         const Execution& execution = {}) {
  grouped_gemm_weight_backward_call(grad, a, offsets, out, options).run(execution);
}

/// The shape of `out`, and its default type: that of `a`.
OutputSpec grouped_gemm_weight_backward_output(const TensorView& grad, const TensorView& a, const TensorView& offsets);

}  // namespace samebits
