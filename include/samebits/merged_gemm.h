#pragma once

#include <optional>
#include <span>

#include "samebits/gemm.h"

namespace samebits {

/// One of the matrices that a merged product takes in place of `b`.
struct GemmPart {
  Operand b;                                      ///< `[N, K]`, with an N of its own
  std::optional<TensorView> bias = std::nullopt;  ///< `[N]`
};

struct MergedGemmOptions {
  /// A gated kind takes two parts of one shape, type and format, both with a bias or neither: the gates, and the up
  /// values. It is not interleaved.
  Activation activation = {};
  GemmTuning tuning = {};
  std::optional<MutableTensorView> preactivation = std::nullopt;  ///< as in `GemmOptions`, with the parts side by side
};

/// `gemm` of `a [M, K]` with two or three matrices, bit for bit as if they were stacked along N. They stay where they
/// are, each with its own scales. It is one launch under a gated activation, and otherwise wherever that is faster.
Call merged_gemm_call(const Operand& a, std::span<const GemmPart> parts, const MutableTensorView& out,
                      const MergedGemmOptions& options = {});
inline void merged_gemm(const Operand& a, std::span<const GemmPart> parts, const MutableTensorView& out,
                        const MergedGemmOptions& options = {}, const Execution& execution = {}) {
  merged_gemm_call(a, parts, out, options).run(execution);
}

/// The shape of `out`, and its default type: that of a 16-bit `a`, else BF16.
OutputSpec merged_gemm_output(const Operand& a, std::span<const GemmPart> parts, const MergedGemmOptions& options = {});

}  // namespace samebits
