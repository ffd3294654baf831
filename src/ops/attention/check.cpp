// The rules for attention's arguments, and their reduction to a `Problem`.
#include <algorithm>
#include <cmath>
#include <optional>
#include <variant>

#include "common/checks.h"
#include "ops/attention/check_sequences.h"
#include "ops/attention/mxfp8.h"
#include "ops/attention/problem.h"
#include "samebits/text.h"

namespace samebits {
namespace {

using enum Error::Kind;
using ops::attention::max_head_dim;
using ops::attention::max_length;
using ops::attention::view4;

bool has_head_scales(const Operand& operand) {
  return operand.format == Format::fp8_tensor && operand.scale &&
         std::ranges::any_of(operand.scale->shape, [](i64 extent) { return extent != 1; });
}

/// Where a scale for each head has its heads: `[H]`, or `[..., H, 1]`.
int head_axis(const TensorView& scale) { return scale.rank() == 1 ? -1 : -2; }

/// `check::operand`, which knows only one scale for a whole tensor, or the same with one for each head.
void check_elements_and_scale(const char* name, const char* scale_name, const Operand& operand, Device device) {
  if (!operand.scale || !has_head_scales(operand)) {
    check::operand(name, operand, device, {Format::plain, Format::fp8_tensor, Format::mxfp8});
    return;
  }
  const TensorView& scale = *operand.scale;
  check::tensor({scale_name, scale}, {DType::f32}, device);
  Operand with_one_scale = operand;
  with_one_scale.scale = TensorView(scale.data, scale.dtype, {}, device);
  check::operand(name, with_one_scale, device);
  const i64 heads = operand.data.shape[-2];
  const bool one_for_each = scale.shape[head_axis(scale)] == heads && scale.elements() == heads;
  if (scale.rank() > operand.data.rank() || !one_for_each) {
    fail(value, scale_name, " has shape ", scale.shape, "; it must have one element, or one for each head: [", heads,
         "], or [", heads, ", 1] with any leading ones that ", name, " has axes for");
  }
}

Vector head_scales(const Operand& operand) {
  if (operand.format != Format::fp8_tensor || !operand.scale) return {};
  const TensorView& scale = *operand.scale;
  return {.data = scale.data, .stride = has_head_scales(operand) ? scale.strides[head_axis(scale)] : 0};
}

void check_operand(const char* name, const char* scale_name, const Operand& operand, Device device) {
  const Dims& shape = operand.data.shape;
  if (shape.rank() != 3 && shape.rank() != 4) {
    fail(value, name, " has shape ", shape, "; it must be [B, S, H, D], or [T, H, D] if it is packed");
  }
  check_elements_and_scale(name, scale_name, operand, device);
  if (shape[-1] < 1 || shape[-1] > max_head_dim) {
    fail(value, name, " has shape ", shape, "; its head dimension must be from 1 to ", max_head_dim);
  }
  if (shape[-2] < 1) fail(value, name, " has shape ", shape, "; it must have at least one head");
  if (shape[-3] > max_length) fail(value, name, " has shape ", shape, "; its length must be at most 2^28");
  const i64 batch = shape.rank() == 4 ? shape[0] : 1;
  if (greater<i64>(batch, 1) * greater<i64>(shape[-3], 1) * shape[-2] >= i64{1} << 31) {
    fail(value, name, " has shape ", shape, "; batch × length × heads must be under 2^31");
  }
}

void refuse_absorbed_mla(const Dims& q, const Dims& v) {
  if (q.rank() > 0 && v.rank() > 0 && q[-1] == 576 && v[-1] == 512) {
    fail(unsupported, "q has head dimension 576 and v has 512, which is MLA's absorbed form; head dimensions must be ",
         "at most ", max_head_dim, ", as in its expanded form (192 and 128)");
  }
}

void check_types(DType q, DType k, DType v) {
  const bool fp8_cache = is_fp8(k) && is_fp8(v);
  if (!fp8_cache && (k != q || v != q)) {
    fail(type, "q, k and v have types ", q, ", ", k, " and ", v, "; all must be bf16, or all f16, or k and v both FP8");
  }
}

float finite(const char* name, float number) {
  if (!std::isfinite(number)) fail(value, name, " is ", number, "; it must be finite");
  return number;
}

/// Scores are divided by the cap and multiplied by it again, and both factors must stay well inside FP32's range.
float checked_softcap(float cap) {
  if (std::isnan(cap) || cap < 0x1p-64F || cap > 0x1p64F) {
    fail(value, "softcap is ", cap, "; it must be positive, from 2^-64 to 2^64 (None, or empty, caps nothing)");
  }
  return cap;
}

void check_choice(const char* name, int choice) {
  if (choice < 0 || choice > 2) fail(value, name, " is ", choice, "; it must be 1 or 2, or 0 for the planner's choice");
}

View4 operand_view(const Operand& operand, bool packed) {
  if (operand.format == Format::mxfp8) return view4(ops::attention::dequantized_view(operand), packed);
  return view4(operand.data, packed);
}

std::optional<ops::attention::BlockScaled> block_scaled(const Operand& q, bool packed_q, const Operand& k,
                                                        bool packed_k) {
  if (q.format != Format::mxfp8 || !q.scale || !k.scale) return std::nullopt;
  return ops::attention::BlockScaled{
      view4(q.data, packed_q), view4(k.data, packed_k), {view4(*q.scale, packed_q), view4(*k.scale, packed_k)}};
}

}  // namespace

OutputSpec attention_output(const Operand& q, const Operand& k, const Operand& v) {
  const Dims& qs = q.data.shape;
  const Dims& ks = k.data.shape;
  const Dims& vs = v.data.shape;
  refuse_absorbed_mla(qs, vs);
  check_operand("q", "q.scale", q, q.data.device);
  check_operand("k", "k.scale", k, q.data.device);
  check_operand("v", "v.scale", v, q.data.device);
  ops::attention::check_mxfp8(q, k, v);
  check_types(q.data.dtype, k.data.dtype, v.data.dtype);

  if (ks[-1] != qs[-1]) {
    fail(value, "k has shape ", ks, " and q has shape ", qs, "; they must have the same head dimension");
  }
  if (!std::equal(vs.begin(), vs.end() - 1, ks.begin(), ks.end() - 1)) {
    fail(value, "v has shape ", vs, " and k has shape ", ks, "; they may differ only in their head dimension");
  }
  if (qs[-2] % ks[-2] != 0) {
    fail(value, "q has ", qs[-2], " heads and k has ", ks[-2], "; q's heads must be a multiple of k's");
  }
  OutputSpec spec = {.shape = qs, .dtype = is_fp8(q.data.dtype) ? DType::bf16 : q.data.dtype};
  spec.shape[-1] = vs[-1];
  return spec;
}

OutputSpec attention_lse(const Operand& q) {
  OutputSpec spec = {.shape = {}, .dtype = DType::f32};
  for (int axis = 0; axis + 1 < q.data.rank(); ++axis) spec.shape.push_back(q.data.shape[axis]);
  return spec;
}

ops::attention::Problem ops::attention::describe(const Operand& q, const Operand& k, const Operand& v,
                                                 const MutableTensorView& out, const AttentionOptions& options) {
  const Device device = q.data.device;
  const Dims shape = attention_output(q, k, v).shape;
  const Sequences sequences = describe_sequences(q.data, k.data, options);
  if (options.page_table && k.format == Format::mxfp8) {
    fail(unsupported, "k and v have format mxfp8 and page_table is given; a paged cache must be plain or fp8_tensor");
  }
  check::tensor({"out", out}, {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2}, device);
  check::shape({"out", out}, shape);
  check::dense_rows({"out", out});
  if (options.lse) {
    check::tensor({"lse", *options.lse}, {DType::f32}, device);
    check::shape({"lse", *options.lse}, attention_lse(q).shape);
  }
  if (options.amax) check::scalar({"amax", *options.amax}, device);
  const auto* out_scale = std::get_if<TensorView>(&options.out_scale);
  if (out_scale != nullptr) check::scalar({"out_scale", *out_scale}, device);
  check_choice("tuning.cluster", options.tuning.cluster);
  check_choice("tuning.split", options.tuning.split);
  if (const int rows = options.tuning.query_tile; rows != 0 && rows != 128 && rows != 192) {
    fail(value, "tuning.query_tile is ", rows, "; it must be 0, 128 or 192");
  }

  const bool packed_q = options.q_offsets.has_value();
  const bool packed_kv = options.kv_offsets.has_value();
  const auto if_mxfp8 = [](const Operand& x) { return x.format == Format::mxfp8 ? &x : nullptr; };
  const auto head_dim = static_cast<double>(q.data.shape[-1]);
  return {
      .q = operand_view(q, packed_q),
      .k = operand_view(k, packed_kv),
      .v = operand_view(v, packed_kv),
      .out = view4(out, packed_q),
      .lse = options.lse ? view4(*options.lse, packed_q) : View4{},
      .has_lse = options.lse.has_value(),
      .sequences = sequences,
      .pages = describe_pages(k.data, options),
      .sinks = check::vector("sinks", options.sinks, shape[-2], check::floats, device),
      .scale = options.scale ? finite("scale", *options.scale) : static_cast<float>(1 / std::sqrt(head_dim)),
      .softcap = options.softcap ? checked_softcap(*options.softcap) : 0,
      .q_scale = head_scales(q),
      .k_scale = head_scales(k),
      .v_scale = head_scales(v),
      .out_scale = out_scale != nullptr ? 1.0F : finite("out_scale", std::get<float>(options.out_scale)),
      .out_scale_on_device = out_scale != nullptr ? static_cast<const float*>(out_scale->data) : nullptr,
      .amax = options.amax ? static_cast<float*>(options.amax->data) : nullptr,
      .block_scaled = block_scaled(q, packed_q, k, packed_kv),
      .mxfp8 = {if_mxfp8(q), if_mxfp8(k), if_mxfp8(v)},
      .tuning = options.tuning,
  };
}

}  // namespace samebits
