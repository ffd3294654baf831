#include <cmath>

#include "common/checks.h"
#include "common/fail.h"
#include "ops/quantize/problem.h"

namespace samebits::ops::quantize {

using enum Error::Kind;

void check_input(const TensorView& x, const QuantizeOptions& options) {
  check::tensor({"x", x}, {DType::bf16, DType::f16, DType::f32}, x.device);
  if (options.format != Format::fp8_tensor) {
    fail(value, "format is ", options.format == Format::plain ? "plain" : concat(static_cast<int>(options.format)),
         "; it must be fp8_tensor");
  }
  const int rank = greater(x.rank(), 1);
  if (options.axis < -rank || options.axis >= rank) {
    fail(value, "axis is ", options.axis, "; for x of shape ", x.shape, " it must be from ", -rank, " to ", rank - 1);
  }
}

Problem describe(const TensorView& x, const MutableTensorView& data, const QuantizeOptions& options) {
  check_input(x, options);
  check::tensor({"data", data}, {DType::e4m3, DType::e5m2}, x.device);
  check::shape({"data", data}, x.shape);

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
  return {.from = x, .to = data, .measured = true};
}

Problem describe(const Operand& x, const MutableTensorView& out) {
  if (x.format == Format::plain) fail(value, "x has format plain; it must be fp8_tensor");
  const float* scale = check::operand("x", x, x.data.device);
  check::tensor({"out", out}, {DType::f32}, x.data.device);
  check::shape({"out", out}, x.data.shape);
  return {.from = x.data, .to = out, .scale = {.on_device = scale}};
}

}  // namespace samebits::ops::quantize
