#include <cmath>

#include "common/block_shapes.h"
#include "common/checks.h"
#include "ops/quantize/problem.h"
#include "samebits/text.h"

namespace samebits::ops::quantize {

using enum Error::Kind;

void check_input(const TensorView& x, const QuantizeOptions& options) {
  check::tensor({"x", x}, check::floats, x.device);
  const Format format = options.format;
  if (format == Format::fp8_tensor) {
    const int rank = greater(x.rank(), 1);
    if (options.axis < -rank || options.axis >= rank) {
      fail(value, "axis is ", options.axis, "; for x of shape ", x.shape, " it must be from ", -rank, " to ", rank - 1);
    }
    return;
  }
  if (!is_block_scaled(format)) {
    fail(value, "format is ", format,
         "; it must be fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, mxfp4 or nvfp4");
  }
  check::block_axis({"x", x}, format, options.axis);
  if (x.shape[options.axis] % packing(format) != 0) {
    fail(value, "x has shape ", x.shape, "; format ", format, " packs two values in a byte, so the extent of axis ",
         options.axis, " must be even");
  }
  if (format != Format::nvfp4 && !std::holds_alternative<std::monostate>(options.scale)) {
    fail(value, "a scale is given for format ", format, ", which measures its own; only fp8_tensor and nvfp4 take one");
  }
}

void check_input(const Operand& x) {
  using enum Format;
  check::operand("x", x, x.data.device, {fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, mxfp4, nvfp4});
}

Problem describe(const TensorView& x, const MutableTensorView& data, const QuantizeOptions& options) {
  check_input(x, options);
  check::elements({"data", data}, options.format, x.device);
  check::shape({"data", data}, data_shape(options.format, x.shape, options.axis));

  if (const auto* number = std::get_if<float>(&options.scale)) {
    if (!std::isfinite(*number) || *number <= 0) {
      fail(value, "the given scale is ", *number, "; it must be positive and finite");
    }
    return {.from = x, .to = data, .scale = {.number = *number}};
  }
  if (const auto* view = std::get_if<TensorView>(&options.scale)) {
    check::scalar({"the given scale", *view}, x.device);
    return {.from = x, .to = data, .scale = {.on_device = static_cast<const float*>(view->data)}};
  }
  return {.from = x, .to = data, .measured = options.format == Format::fp8_tensor || options.format == Format::nvfp4};
}

Problem describe(const Operand& x, const MutableTensorView& out) {
  check_input(x);
  check::tensor({"out", out}, check::floats, x.data.device);
  check::shape({"out", out}, values_shape(x));
  return {.from = x.data, .to = out, .scale = {.on_device = check::scale_of(x)}};
}

void check_scales(const TensorView& x, const MutableTensorView& scale, const QuantizeOptions& options) {
  check::scale({"scale", scale}, "", options.format, x.shape, options.axis, x.device);
  if (options.format == Format::nvfp4) {
    if (!options.global_scale) fail(value, "global_scale is missing; format nvfp4 needs one FP32 to write it to");
    check::scalar({"global_scale", *options.global_scale}, x.device);
  } else if (options.global_scale) {
    fail(value, "global_scale is given for format ", options.format, "; only format nvfp4 has one");
  }
}

BlockProblem pair_up(const TensorView& values, const Operand& quantized) {
  return {.format = quantized.format,
          .axis = (quantized.axis + values.rank()) % values.rank(),
          .values = values,
          .data = quantized.data,
          .scale = quantized.scale.value_or(TensorView()),
          .global_scale = quantized.global_scale ? static_cast<const float*>(quantized.global_scale->data) : nullptr};
}

}  // namespace samebits::ops::quantize
