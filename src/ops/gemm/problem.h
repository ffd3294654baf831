#pragma once

#include <cstddef>
#include <optional>

#include "common/base.h"
#include "ops/gemm/spec.h"
#include "samebits/activation.h"
#include "samebits/gemm.h"

namespace samebits::ops::gemm {

/// M, N, K, and the product of the batch dimensions, are each at most this.
inline constexpr i64 max_extent = i64{1} << 30;

/// A checked call. The leading dimensions are merged as far as their strides allow: into M where `b` is shared, and
/// otherwise into the two batch axes, which all three views have in full.
struct Problem {
  Device device;
  View4 a;    // [outer batch, inner batch, M, K], any strides
  View4 b;    // [outer batch, inner batch, N, K], any strides
  View4 out;  // [outer batch, inner batch, M, N], stride 1 along N
  Scales a_scale;
  Scales b_scale;  // block scales serve 128 rows each
  float alpha = 1.0F;
  Vector bias;
  Activation activation = {};
  // Under a gated activation, `b`, `b_scale` and `bias` are the gates' half, and these are the other. N is the
  // output's.
  View4 up = {};
  Scales up_scale = {};
  Vector up_bias = {};
  std::optional<View4> residual = std::nullopt;  // in the shape of `out`, with stride 1 along N; it may be `out` itself

  [[nodiscard]] i64 batch() const { return out.shape[0] * out.shape[1]; }
  [[nodiscard]] i64 m() const { return out.shape[2]; }
  [[nodiscard]] i64 n() const { return out.shape[3]; }
  [[nodiscard]] i64 k() const { return a.shape[3]; }
};

/// Checks devices, types, shapes and strides, and looks at no pointer.
Problem describe(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options);

void run_cpu(const Problem& problem);

std::size_t gpu_workspace_bytes(const Problem& problem);
std::vector<Kernel> gpu_kernels(const Problem& problem);
/// The output is not empty, and the workspace is large enough.
void run_gpu(const Problem& problem, const GemmTuning& tuning, const Execution& execution);

}  // namespace samebits::ops::gemm
