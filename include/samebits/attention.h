#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "samebits/execution.h"
#include "samebits/kernels.h"
#include "samebits/tensor.h"

namespace samebits {

/// Which key lies on query i's diagonal.
enum class Align : unsigned char {
  bottom_right,  ///< key i + kv_len − q_len: the last query meets the last key
  top_left,      ///< key i
};

/// How many keys a query sees on each side of its diagonal, beside the diagonal's own. An empty side is open.
struct Window {
  std::optional<std::int64_t> left = std::nullopt;
  std::optional<std::int64_t> right = std::nullopt;
};

/// Overrides the planner on a GPU. 0 leaves a choice to it. No choice changes a result's bits.
struct AttentionTuning {
  int cluster = 0;  ///< 1 or 2 SMs share their loads of K and V
};

/// Index arrays are `[B]`, in int32 or int64, on the operands' device. Values outside the tensors are clamped.
struct AttentionOptions {
  bool causal = false;
  Window window = {};
  Align align = Align::bottom_right;
  std::optional<float> scale = std::nullopt;        ///< multiplies q·k; D^-½ by default
  std::optional<TensorView> sinks = std::nullopt;   ///< `[H]`, BF16, FP16 or FP32: a logit with no value row
  std::optional<TensorView> q_lens = std::nullopt;  ///< real rows, counted from the start; all by default
  std::optional<TensorView> kv_lens = std::nullopt;
  std::optional<TensorView> q_starts = std::nullopt;  ///< the first real row (left padding); 0 by default
  std::optional<TensorView> kv_starts = std::nullopt;
  std::optional<TensorView> kv_positions = std::nullopt;  ///< the first real key's absolute position; 0 by default
  std::variant<float, TensorView> out_scale = 1.0F;      ///< multiplies the output: a number, or one FP32 on the device
  std::optional<MutableTensorView> lse = std::nullopt;   ///< receives ln Σ exp(logit): FP32 `[B, S, H]`
  std::optional<MutableTensorView> amax = std::nullopt;  ///< receives the largest |out| before `out_scale`: one FP32
  AttentionTuning tuning = {};
};

/// out = softmax(scale · q kᵀ) v, for `q [B, S, H, D]`, `k [B, Skv, Hkv, D]` and `v [B, Skv, Hkv, Dv]`.
///
/// The operands are all BF16, all FP16, or all FP8. `out [B, S, H, Dv]` is FP8, 16-bit or FP32, and its last axis has
/// stride 1. Query head h reads KV head h / (H / Hkv). A padded row, and a row that sees no key, gives 0. A row's bits
/// depend only on its query, the keys and values that it sees, and their absolute positions.
void attention(const Operand& q, const Operand& k, const Operand& v, const MutableTensorView& out,
               const AttentionOptions& options = {}, const Execution& execution = {});

/// The shape of `out`, and its default type: BF16 for FP8 operands, else theirs.
OutputSpec attention_output(const Operand& q, const Operand& k, const Operand& v);

/// Bytes of workspace that the call needs: a transposed copy of an FP8 `v`, and a copy of any operand whose rows are
/// not aligned to 16 bytes.
std::size_t attention_workspace_bytes(const Operand& q, const Operand& k, const Operand& v,
                                      const MutableTensorView& out, const AttentionOptions& options = {});

/// Every kernel that this call may run at any batch size and length. No pointer is read; null counts as aligned.
std::vector<Kernel> attention_kernels(const Operand& q, const Operand& k, const Operand& v,
                                      const MutableTensorView& out, const AttentionOptions& options = {});

}  // namespace samebits
