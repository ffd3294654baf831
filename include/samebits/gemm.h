#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "samebits/activation.h"
#include "samebits/execution.h"
#include "samebits/kernels.h"
#include "samebits/tensor.h"

namespace samebits {

/// How clusters come by their tiles.
enum class GemmScheduler : unsigned char {
  planned,
  fixed,  ///< each has a share that is known beforehand
  queue,  ///< each takes the next from a counter, in 16 more bytes of workspace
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
};

/// out = activation(alpha · a bᵀ + bias) + residual, for `a [..., M, K]` and `b [..., N, K]`, whose leading dimensions
/// broadcast.
///
/// Both operands are BF16, both FP16, or both FP8 (E4M3 and E5M2 mix). An FP8 operand may have the format `fp8_tensor`,
/// `fp8_row` or `fp8_128x128`, and `a` also `fp8_1x128`, along K. `out` is BF16, FP16 or FP32, and its last axis has
/// stride 1. An element's bits depend only on its rows of `a` and `b`, their scales, and its own part of the options.
void gemm(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options = {},
          const Execution& execution = {});

/// The shape of `out`, and its default type: BF16 for FP8 operands, else theirs.
OutputSpec gemm_output(const Operand& a, const Operand& b, const GemmOptions& options = {});

/// Bytes of workspace that the call needs: 0, unless an operand has to be copied to rows aligned to 16 bytes.
std::size_t gemm_workspace_bytes(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options = {});

/// Every kernel that the planner may pick for these operands at any M. No pointer is read; null counts as aligned.
std::vector<Kernel> gemm_kernels(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options = {});

}  // namespace samebits
