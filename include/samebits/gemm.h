#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "samebits/activation.h"
#include "samebits/call.h"
#include "samebits/quantize.h"
#include "samebits/tensor.h"

namespace samebits {

/// How clusters come by their tiles.
enum class GemmScheduler : unsigned char {
  planned,
  fixed,  ///< each has a share that is known beforehand
  queue,  ///< each takes the next from a counter, in 16 more bytes of workspace; on Blackwell, by cluster launch
          ///< control
};

/// Overrides the planner on a GPU. 0 leaves a choice to it. No choice changes a result's bits.
struct GemmTuning {
  int block_m = 0;  ///< the output tile of one SM; give both or neither
  int block_n = 0;
  int cluster_m = 0;  ///< tiles along M and N that share their loads; give both or neither
  int cluster_n = 0;
  int fallback_m = 0;  ///< a smaller shape that divides that one, for the SMs that can't form it; give both or neither
  int fallback_n = 0;
  GemmScheduler scheduler = GemmScheduler::planned;
};

struct GemmOptions {
  float alpha = 1.0F;
  std::optional<TensorView> bias = std::nullopt;  ///< `[N]`, in BF16, FP16 or FP32
  Activation activation = {};                     ///< a gated kind needs an even N, and gives N / 2 columns
  /// BF16, FP16 or FP32, with the last axis of `out` and stride 1 along it. Its other axes broadcast. It may be `out`.
  std::optional<TensorView> residual = std::nullopt;
  GemmTuning tuning = {};
  /// Makes `out` and `out_scales` the data and scales that `quantize` would give for the FP32 result. Its axis is the
  /// last.
  std::optional<QuantizeOptions> quantize = std::nullopt;
  std::optional<MutableTensorView> out_scales = std::nullopt;  ///< as `gemm_out_scales` gives it, with any strides
  /// Also receives alpha · a bᵀ + bias, for `activation_backward`. It is `[..., M, N]` with stride 1 along N, in FP16
  /// if `a` is and else in BF16. Its gates come before its up values, also if those of `b` are interleaved.
  std::optional<MutableTensorView> preactivation = std::nullopt;
};

/// out = activation(alpha · a bᵀ + bias) + residual, for `a [..., M, K]` and `b [..., N, K]`, whose leading dimensions
/// broadcast.
///
/// An operand is 16-bit, FP8, or quantized along K in any format; docs/gemm.md has the table of pairs. `out` is BF16,
/// FP16 or FP32 unless it is quantized, and its last axis has stride 1. An element's bits depend only on its rows of
/// `a` and `b`, their scales, and its own part of the options.
///
/// The backward pass is two more calls on transposed views, which Hopper reads where they lie: the gradient of `a` is
/// `gemm(grad, bᵀ)`, and that of `b` is `gemm(gradᵀ, aᵀ)`.
Call gemm_call(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options = {});
inline void gemm(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options = {},
                 const Execution& execution = {}) {
  gemm_call(a, b, out, options).run(execution);
}

/// The shape of `out`, and its default type: that of a 16-bit `a`, else BF16, or under `options.quantize` the data's.
OutputSpec gemm_output(const Operand& a, const Operand& b, const GemmOptions& options = {});

/// The shape and default type of `options.out_scales`, given `options.quantize`.
OutputSpec gemm_out_scales(const Operand& a, const Operand& b, const GemmOptions& options);

/// Bytes of workspace that the call needs: for a queue of tiles, for operands that have to be copied to rows aligned to
/// 16 bytes, and for the FP32 result where quantizing it is not fused. Most calls need none.
inline std::size_t gemm_workspace_bytes(const Operand& a, const Operand& b, const MutableTensorView& out,
                                        const GemmOptions& options = {}) {
  return gemm_call(a, b, out, options).workspace_bytes();
}

/// Every kernel that the planner may pick for these operands at any M. No pointer is read; null counts as aligned.
inline std::vector<Kernel> gemm_kernels(const Operand& a, const Operand& b, const MutableTensorView& out,
                                        const GemmOptions& options = {}, std::string_view arch = default_arch) {
  return gemm_call(a, b, out, options).kernels(arch);
}

}  // namespace samebits
