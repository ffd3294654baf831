#pragma once

#include <optional>

#include "common/base.h"
#include "ops/attention/spec.h"
#include "samebits/attention.h"

namespace samebits::ops::attention {

/// An MXFP8 q and k as they are stored, for a tensor core that applies block scales.
struct BlockScaled {
  View4 q;
  View4 k;
  BlockScales scales;
};

/// A checked call. A packed tensor has B = 1 here, and paged K and V are `[pages, page, Hkv, D]`. The product of any
/// view's first three extents is under 2^31. An MXFP8 operand appears as its BF16 copy (mxfp8.h).
struct Problem {
  View4 q;    // [B, S, H, D], any strides
  View4 k;    // [B, Skv, Hkv, D], any strides
  View4 v;    // [B, Skv, Hkv, Dv], any strides
  View4 out;  // [B, S, H, Dv], stride 1 along Dv
  View4 lse;  // [B, S, H, 1], any strides
  bool has_lse = false;
  Sequences sequences;
  Pages pages = {};
  Vector sinks;
  float scale = 1.0F;
  float softcap = 0;  // 0: none
  Vector q_scale;     // FP32, by head; one scale for all has stride 0
  Vector k_scale;
  Vector v_scale;
  float out_scale = 1.0F;
  const float* out_scale_on_device = nullptr;  // replaces `out_scale`
  float* amax = nullptr;
  std::optional<BlockScaled> block_scaled = std::nullopt;
  const Operand* mxfp8[3] = {};  // those of the caller's q, k and v that have this format
  AttentionTuning tuning = {};

  [[nodiscard]] bool empty() const { return out.shape[0] == 0 || out.shape[1] == 0; }
  [[nodiscard]] int batch() const { return sequences.count; }
  [[nodiscard]] int heads() const { return static_cast<int>(q.shape[2]); }
  [[nodiscard]] int kv_heads() const { return static_cast<int>(k.shape[2]); }
};

/// Checks devices, types, shapes and strides, and looks at no pointer. The result refers to MXFP8 operands.
Problem describe(const Operand& q, const Operand& k, const Operand& v, const MutableTensorView& out,
                 const AttentionOptions& options);

void run_cpu(const Problem& problem);

}  // namespace samebits::ops::attention
