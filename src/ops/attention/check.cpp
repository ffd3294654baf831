// The rules for attention's arguments, and their reduction to a `Problem`.
#include <cmath>
#include <optional>
#include <variant>

#include "common/checks.h"
#include "common/fail.h"
#include "ops/attention/problem.h"

namespace samebits {
namespace {

using enum Error::Kind;
using ops::attention::max_head_dim;
using ops::attention::max_length;
using ops::attention::open_side;
using ops::attention::Sequences;

void check_heads(const char* name, const Operand& operand, const char* layout, Device device) {
  check::operand(name, operand, device);
  const Dims& shape = operand.data.shape;
  if (shape.rank() != 4) fail(value, name, " has shape ", shape, "; it must be ", layout);
  if (shape[3] < 1 || shape[3] > max_head_dim) {
    fail(value, name, " has shape ", shape, "; its head dimension must be from 1 to ", max_head_dim);
  }
  if (shape[2] < 1) fail(value, name, " has shape ", shape, "; it must have at least one head");
  if (shape[1] > max_length) fail(value, name, " has shape ", shape, "; its length must be at most 2^28");
  if (greater<i64>(shape[0], 1) * greater<i64>(shape[1], 1) * shape[2] >= i64{1} << 31) {
    fail(value, name, " has shape ", shape, "; batch × length × heads must be under 2^31");
  }
}

float finite(const char* name, float number) {
  if (!std::isfinite(number)) fail(value, name, " is ", number, "; it must be finite");
  return number;
}

int window_side(const char* side, std::optional<std::int64_t> keys) {
  if (keys && *keys < 0) {
    fail(value, "window's ", side, " side is ", *keys,
         "; it must not be negative (None, or empty, leaves a side open)");
  }
  return static_cast<int>(lesser<i64>(keys.value_or(open_side), open_side));
}

Sequences describe_sequences(const TensorView& q, const TensorView& k, const AttentionOptions& options) {
  if (options.align != Align::bottom_right && options.align != Align::top_left) {
    fail(value, "align is ", static_cast<int>(options.align), "; it must be bottom_right or top_left");
  }
  const auto indices = [&](const char* name, const std::optional<TensorView>& view) {
    return check::vector(name, view, q.shape[0], {DType::i32, DType::i64}, q.device);
  };
  const int right = window_side("right", options.window.right);
  return {
      .count = static_cast<int>(q.shape[0]),
      .q_rows = static_cast<int>(q.shape[1]),
      .kv_rows = static_cast<int>(k.shape[1]),
      .left = window_side("left", options.window.left),
      .right = options.causal ? 0 : right,
      .bottom_right = options.align == Align::bottom_right,
      .q_offsets = {},
      .q_starts = indices("q_starts", options.q_starts),
      .q_lens = indices("q_lens", options.q_lens),
      .kv_offsets = {},
      .kv_starts = indices("kv_starts", options.kv_starts),
      .kv_lens = indices("kv_lens", options.kv_lens),
      .kv_positions = indices("kv_positions", options.kv_positions),
  };
}

/// A view of rank 3 gains a last axis of extent 1.
template <class Void>
View4 view4(const BasicTensorView<Void>& view) {
  View4 result = {const_cast<void*>(view.data), view.dtype, {1, 1, 1, 1}, {1, 1, 1, 1}};
  for (int axis = 0; axis < view.rank(); ++axis) {
    result.shape[axis] = view.shape[axis];
    result.stride[axis] = view.strides[axis];
  }
  if (result.shape[3] == 1) result.stride[3] = 1;
  return result;
}

}  // namespace

OutputSpec attention_output(const Operand& q, const Operand& k, const Operand& v) {
  check_heads("q", q, "[B, S, H, D]", q.data.device);
  check_heads("k", k, "[B, Skv, Hkv, D]", q.data.device);
  check_heads("v", v, "[B, Skv, Hkv, Dv]", q.data.device);
  const bool fp8 = is_fp8(q.data.dtype) && is_fp8(k.data.dtype) && is_fp8(v.data.dtype);
  if (!fp8 && (k.data.dtype != q.data.dtype || v.data.dtype != q.data.dtype)) {
    fail(type, "q, k and v have types ", q.data.dtype, ", ", k.data.dtype, " and ", v.data.dtype,
         "; all must be bf16, f16, or FP8");
  }

  const Dims& qs = q.data.shape;
  const Dims& ks = k.data.shape;
  const Dims& vs = v.data.shape;
  if (ks[0] != qs[0] || ks[3] != qs[3]) {
    fail(value, "k has shape ", ks, " and q has shape ", qs, "; they must have the same batch and head dimension");
  }
  if (vs[0] != ks[0] || vs[1] != ks[1] || vs[2] != ks[2]) {
    fail(value, "v has shape ", vs, " and k has shape ", ks, "; they must have the same batch, length and heads");
  }
  if (qs[2] % ks[2] != 0) {
    fail(value, "q has ", qs[2], " heads and k has ", ks[2], "; q's heads must be a multiple of k's");
  }
  return {.shape = {qs[0], qs[1], qs[2], vs[3]}, .dtype = fp8 ? DType::bf16 : q.data.dtype};
}

ops::attention::Problem ops::attention::describe(const Operand& q, const Operand& k, const Operand& v,
                                                 const MutableTensorView& out, const AttentionOptions& options) {
  const Device device = q.data.device;
  const Dims shape = attention_output(q, k, v).shape;
  check::tensor({"out", out}, {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2}, device);
  check::shape({"out", out}, shape);
  check::dense_rows({"out", out});
  if (options.lse) {
    check::tensor({"lse", *options.lse}, {DType::f32}, device);
    check::shape({"lse", *options.lse}, {shape[0], shape[1], shape[2]});
  }
  if (options.amax) check::scalar({"amax", *options.amax}, device);
  const auto* out_scale = std::get_if<TensorView>(&options.out_scale);
  if (out_scale != nullptr) check::scalar({"out_scale", *out_scale}, device);

  const auto head_dim = static_cast<double>(q.data.shape[3]);
  return {
      .device = device,
      .q = view4(q.data),
      .k = view4(k.data),
      .v = view4(v.data),
      .out = view4(out),
      .lse = options.lse ? view4(*options.lse) : View4{},
      .has_lse = options.lse.has_value(),
      .sequences = describe_sequences(q.data, k.data, options),
      .sinks = check::vector("sinks", options.sinks, shape[2], {DType::bf16, DType::f16, DType::f32}, device),
      .scale = options.scale ? finite("scale", *options.scale) : static_cast<float>(1 / std::sqrt(head_dim)),
      .q_scale = {check::scale_of(q)},
      .k_scale = {check::scale_of(k)},
      .v_scale = {check::scale_of(v)},
      .out_scale = out_scale != nullptr ? 1.0F : finite("out_scale", std::get<float>(options.out_scale)),
      .out_scale_on_device = out_scale != nullptr ? static_cast<const float*>(out_scale->data) : nullptr,
      .amax = options.amax ? static_cast<float*>(options.amax->data) : nullptr,
  };
}

}  // namespace samebits
