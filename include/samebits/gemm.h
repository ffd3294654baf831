#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "samebits/execution.h"
#include "samebits/kernels.h"
#include "samebits/tensor.h"

namespace samebits {

/// Overrides the planner on a GPU. 0 leaves a choice to it. No choice changes a result's bits.
struct GemmTuning {
  int block_m = 0;  ///< the output tile of one SM; give both or neither
  int block_n = 0;
  int cluster_m = 0;  ///< tiles along M and N that share their loads; give both or neither
  int cluster_n = 0;
};

struct GemmOptions {
  float alpha = 1.0F;
  std::optional<TensorView> bias = std::nullopt;  ///< `[N]`, in BF16, FP16 or FP32
  GemmTuning tuning = {};
};

/// out = alpha · a bᵀ + bias, for `a [..., M, K]` and `b [..., N, K]`, whose leading dimensions broadcast.
///
/// Both operands are BF16, both FP16, or both FP8 (E4M3 and E5M2 mix). `out` is BF16, FP16 or FP32, and its last axis
/// has stride 1. An element's bits depend only on its row of `a`, its row of `b`, the scales, `alpha` and its bias.
void gemm(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options = {},
          const Execution& execution = {});

/// The shape of `out`, and its default type: BF16 for FP8 operands, else theirs.
OutputSpec gemm_output(const Operand& a, const Operand& b);

/// Bytes of workspace that the call needs: 0, unless an operand has to be copied to rows aligned to 16 bytes.
std::size_t gemm_workspace_bytes(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options = {});

/// Every kernel that the planner may pick for these operands at any M. No pointer is read; null counts as aligned.
std::vector<Kernel> gemm_kernels(const Operand& a, const Operand& b, const MutableTensorView& out);

}  // namespace samebits
