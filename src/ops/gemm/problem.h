#pragma once

#include <optional>

#include "common/base.h"
#include "ops/gemm/spec.h"
#include "samebits/activation.h"
#include "samebits/gemm.h"

namespace samebits::ops::gemm {

/// M, N, K, and the product of the batch dimensions, are each at most this.
inline constexpr i64 max_extent = i64{1} << 30;
inline constexpr int max_groups = 1024;

struct Matrices {
  View4 elements;  // [outer batch, inner batch, rows, K], any strides. FP4 has the type e2m1x2, and K / 2 columns.
  SumScales scales;
  BlockScales blocks;
};

/// What earlier launches of the same plan have done for a grouped product.
struct PriorLaunches {
  u32* queue = nullptr;  // a counter that they have set to 0, which saves the launch that clears one
  bool settled = false;  // another launch has followed the one that wrote that counter and the offsets
};

/// A checked call. The leading dimensions are merged as far as their strides allow: into M where `b` is shared, and
/// otherwise into the two batch axes, which all views have in full. In a grouped call they have extent 1, but for the
/// inner one of `b` and `up`, which counts the groups. Where groups cut K, that of `out` and `residual` counts them.
struct Problem {
  Matrices a;
  Matrices b;
  View4 out;  // [outer batch, inner batch, M, N], stride 1 along N. FP4 has the type e2m1x2, and N / 2 columns.
  float alpha = 1.0F;
  Bias bias = {};
  Activation activation = {};
  // Under a gated activation, `b` and `bias` are the gates' half, and these are the other. N is the output's.
  Matrices up = {};
  Bias up_bias = {};
  std::optional<View4> residual = std::nullopt;  // [.., M, N] with stride 1 along N; it may be `out` itself
  // What the activation takes is stored too. Under a gated one, the view is the gates' half and the other follows it.
  std::optional<View4> preactivation = std::nullopt;
  OutScales out_scales = {};
  Groups groups = {};  // none in a dense call
  GemmTuning tuning = {};
  PriorLaunches prior = {};

  [[nodiscard]] i64 batch() const { return out.shape[0] * out.shape[1]; }
  [[nodiscard]] i64 m() const { return out.shape[2]; }
  [[nodiscard]] i64 n() const { return b.elements.shape[2]; }
  [[nodiscard]] i64 k() const { return a.elements.shape[3] * (a.elements.dtype == DType::e2m1x2 ? 2 : 1); }
  [[nodiscard]] bool empty() const { return batch() == 0 || m() == 0 || n() == 0; }
  [[nodiscard]] bool grouped() const { return groups.count > 0 && !groups.cut_k; }
  [[nodiscard]] int halves() const { return is_gated(activation.kind) ? 2 : 1; }
  [[nodiscard]] bool dequantizes() const {
    return needs_dequantizing(a.elements.dtype, a.blocks.format, b.elements.dtype, b.blocks.format);
  }
};

/// One half of a `Problem`'s pre-activation: 0 for the gates or for all, and 1 for the up values.
inline View4 half_of(View4 preactivation, int half) {
  const i64 bytes = half * preactivation.shape[3] * size_of(preactivation.dtype);
  preactivation.data = reinterpret_cast<void*>(reinterpret_cast<i64>(preactivation.data) + bytes);  // it may be null
  return preactivation;
}

/// Whether the GPU's epilogue can quantize to `format`, under a scale that is given or its block's own. A warp must
/// hold a whole block, and under swap-AB it holds only 32 or 64 columns.
constexpr bool epilogue_quantizes(Format format, bool dequantized) {
  return format == Format::fp8_tensor || scales_elements(format) || (format == Format::fp8_1x128 && !dequantized);
}

void run_cpu(const Problem& problem);

}  // namespace samebits::ops::gemm
