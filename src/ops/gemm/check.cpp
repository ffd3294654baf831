#include "ops/gemm/check.h"

#include <algorithm>

#include "common/block_shapes.h"
#include "common/checks.h"
#include "ops/quantize/problem.h"
#include "samebits/text.h"

namespace samebits::ops::gemm {
namespace {

using enum Error::Kind;

i64 k_of(const Operand& operand) { return operand.data.shape[-1] * packing(operand.format); }

void check_matrices(const char* name, const Operand& operand, const char* rows, Device device) {
  using enum Format;
  check::operand(name, operand, device, {plain, fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, mxfp4, nvfp4});
  const Dims& shape = operand.data.shape;
  if (shape.rank() < 2) fail(value, name, " has shape ", shape, "; it must be [..., ", rows, ", K]");
  if (shape[-2] > max_extent || k_of(operand) > max_extent) {
    fail(value, name, " has shape ", shape, "; ", rows, " and K must each be at most 2^30");
  }
  // Square blocks are the same along either of the last two axes.
  const bool along_k = operand.axis == -1 || operand.axis == shape.rank() - 1 || block_rows(operand.format) > 1;
  if (is_block_scaled(operand.format) && !along_k) {
    fail(unsupported, name, " is ", operand.format, " along axis ", operand.axis,
         "; it must be scaled along K, the last");
  }
}

/// `check_matrices` for the `b` of a grouped call, in which each matrix may have its own scale.
void check_experts(const Operand& b, Device device) {
  const Dims& shape = b.data.shape;
  if (shape.rank() != 3 || shape[0] < 1 || shape[0] > max_groups) {
    fail(value, "b has shape ", shape, "; it must be [E, N, K], with E from 1 to ", max_groups);
  }
  const std::optional<TensorView>* scale = matrix_scale(b);
  if (scale == nullptr || !*scale || std::ranges::all_of((*scale)->shape, [](i64 extent) { return extent == 1; })) {
    check_matrices("b", b, "N", device);
    return;
  }
  const bool global = b.format == Format::nvfp4;
  const check::Named each(global ? "b.global_scale" : "b.scale", **scale);
  check::tensor(each, {DType::f32}, device);
  if (*each.shape != Dims{shape[0]} && *each.shape != Dims{shape[0], 1, 1}) {
    fail(value, each.name, " has shape ", *each.shape, "; it must have one element, or be ", Dims{shape[0]}, " or ",
         Dims{shape[0], 1, 1});
  }
  Operand first = b;
  (global ? first.global_scale : first.scale) = TensorView(each.data, each.dtype, {}, device);
  check_matrices("b", first, "N", device);
}

void check_pair(const Operand& a, const Operand& b) {
  if (is_16_bit(b.data.dtype) && a.format != Format::plain) {
    fail(unsupported, "a has format ", a.format, " and b has type ", b.data.dtype,
         "; a quantized a needs an FP8 or quantized b, so quantize b or dequantize a");
  }
  if (is_16_bit(b.data.dtype) && a.data.dtype != b.data.dtype) {
    fail(type, "a has type ", a.data.dtype, " and b has type ", b.data.dtype, "; a 16-bit b needs an a of its type");
  }
  if (scales_partial_sums(a.format) && scales_elements(b.format)) {
    fail(unsupported, "a has format ", a.format, " and b has format ", b.format,
         "; an MX or NVFP4 b needs an a without FP32 block scales, so give a in 16 bits or in another format");
  }
  if (k_of(a) != k_of(b)) {
    fail(value, "a has shape ", values_shape(a), " and b has shape ", values_shape(b),
         "; they must be [..., M, K] and [..., N, K] with the same K",
         is_fp4(a.format) || is_fp4(b.format) ? ", where a byte of FP4 counts as two values" : "");
  }
}

/// Checks the activation, and returns the width of the output.
i64 activated_width(const Operand& b, const Activation& activation) {
  check::activation(activation);
  const i64 n = b.data.shape[-2];
  if (!is_gated(activation.kind)) return n;
  if (n % 2 != 0) fail(value, "b has shape ", b.data.shape, "; a gated activation needs an even N");
  if (b.format == Format::fp8_128x128 && activation.interleaved) {
    fail(unsupported,
         "b has format fp8_128x128 and the activation is interleaved; in that format the gates must be the first half "
         "of N");
  }
  if (b.format == Format::fp8_128x128 && n / 2 % block_rows(b.format) != 0) {
    fail(unsupported, "b has shape ", b.data.shape,
         " and format fp8_128x128; under a gated activation N / 2 must be a multiple of 128");
  }
  return n / 2;
}

Dims batch_shape(const TensorView& a, const TensorView& b) {
  Dims shape;
  for (int axis = -greater(a.rank(), b.rank()); axis < -2; ++axis) {
    const i64 of_a = extent_along(a, axis);
    const i64 of_b = extent_along(b, axis);
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      fail(value, "a has shape ", a.shape, " and b has shape ", b.shape, "; their leading dimensions must broadcast");
    }
    shape.push_back(of_a == 1 ? of_b : of_a);
  }
  return shape;
}

void check_bias(const TensorView& bias, const TensorView& b, bool grouped) {
  check::tensor({"bias", bias}, check::floats, b.device);
  const Dims shared = {b.shape[-2]};
  if (!grouped) {
    check::shape({"bias", bias}, shared);
  } else if (const Dims each = {b.shape[0], b.shape[1]}; bias.shape != each && bias.shape != shared) {
    fail(value, "bias has shape ", bias.shape, "; it must be ", each, " or ", shared);
  }
}

void check_residual(const TensorView& residual, const Dims& shape, Device device) {
  check::tensor({"residual", residual}, check::floats, device);
  bool fits = residual.rank() >= 1 && residual.rank() <= shape.rank() && residual.shape[-1] == shape[-1];
  for (int axis = -2; fits && axis >= -residual.rank(); --axis) {
    fits = residual.shape[axis] == 1 || residual.shape[axis] == shape[axis];
  }
  if (!fits) {
    fail(value, "residual has shape ", residual.shape, "; it must be ", shape,
         ", or broadcast to that along all but the last axis");
  }
  check::dense_rows({"residual", residual});
}

void check_plain_out(const Arguments& call, const Dims& shape, Device device) {
  check::tensor({"out", call.out}, check::floats, device);
  check::shape({"out", call.out}, shape);
  if (call.options.out_scales) fail(value, "out_scales is given without quantize; only a quantized output has scales");
}

void check_quantized_out(const Arguments& call, const QuantizeOptions& how, const Dims& shape, Device device) {
  const Dims data = quantized_result(shape, call.options).data.shape;
  check::elements({"out", call.out}, how.format, device);
  check::shape({"out", call.out}, data);
  const std::optional<MutableTensorView>& scales = call.options.out_scales;
  if (!scales) fail(value, "out_scales is missing; format ", how.format, " needs a place for its scales");
  check::scale({"out_scales", *scales}, "", how.format, shape, -1, device);

  // What is left concerns the given scale and the global one.
  const TensorView result(nullptr, DType::f32, shape, device);
  static_cast<void>(quantize::describe(result, call.out, how));
  quantize::check_scales(result, *scales, how);
}

}  // namespace

OutputSpec result_of(const Operand& a, const Operand& b, const GemmOptions& options, bool grouped) {
  const Device device = a.data.device;
  if (grouped && a.data.rank() != 2) fail(value, "a has shape ", a.data.shape, "; it must be [rows, K]");
  check_matrices("a", a, "M", device);
  grouped ? check_experts(b, device) : check_matrices("b", b, "N", device);
  check_pair(a, b);

  OutputSpec result = {.shape = grouped ? Dims() : batch_shape(a.data, b.data),
                       .dtype = dequantized_type(a.data.dtype)};
  result.shape.push_back(a.data.shape[-2]);
  result.shape.push_back(activated_width(b, options.activation));
  return result;
}

QuantizeOutput quantized_result(const Dims& shape, const GemmOptions& options) {
  if (!options.quantize) fail(value, "quantize is missing; only a quantized output has scales");
  const QuantizeOptions& how = *options.quantize;
  if (how.axis != -1 && how.axis != shape.rank() - 1) {
    fail(unsupported, "the output is quantized along axis ", how.axis, "; it must be the last");
  }
  if (shape[-1] % packing(how.format) != 0) {
    fail(value, "the result has shape ", shape, "; format ", how.format,
         " packs two values in a byte, so its width must be even");
  }
  return quantize_output({nullptr, DType::f32, shape}, how);
}

void check_preactivation(const TensorView& view, const Operand& a, Dims shape, const Activation& activation) {
  shape[-1] *= is_gated(activation.kind) ? 2 : 1;
  check::tensor({"preactivation", view}, {dequantized_type(a.data.dtype)}, a.data.device);
  check::shape({"preactivation", view}, shape);
  check::dense_rows({"preactivation", view});
}

bool adds_in_place(const std::optional<TensorView>& residual, const TensorView& out) {
  if (!residual || residual->data != out.data || residual->dtype != out.dtype) return false;
  for (int axis = -1; axis >= -out.rank(); --axis) {
    if (out.shape[axis] <= 1) continue;
    if (extent_along(*residual, axis) == 1 || residual->strides[axis] != out.strides[axis]) return false;
  }
  return true;
}

Dims check_call(const Arguments& call) {
  const auto& [a, b, groups, out, options] = call;
  const Device device = a.data.device;
  const Dims shape = result_of(a, b, options, groups.has_value()).shape;
  options.quantize ? check_quantized_out(call, *options.quantize, shape, device) : check_plain_out(call, shape, device);
  check::dense_rows({"out", out});
  if (options.residual) check_residual(*options.residual, shape, device);
  if (options.bias) check_bias(*options.bias, b.data, groups.has_value());
  if (options.preactivation) check_preactivation(*options.preactivation, a, shape, options.activation);
  if (groups.has_value()) {
    check::tensor({"offsets", groups->offsets}, check::indices, device);
    check::shape({"offsets", groups->offsets}, {b.data.shape[0] + 1});
  }
  return shape;
}

}  // namespace samebits::ops::gemm
