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

}  // namespace samebits
