// The Python binding of `quantize` and `dequantize`.
#include "binding/invocation.h"
#include "samebits/quantize.h"

namespace samebits::python {
namespace {

/// The type of the data that `quantize` writes.
DType to_element(handle value, Format format) {
  const auto element = to_choice<DType>("element", value, {{"e4m3", DType::e4m3}, {"e5m2", DType::e5m2}});
  if (!is_fp4(format)) return element;
  if (element != DType::e4m3) {
    fail(Error::Kind::value, "element is '", element, "'; format ", format,
         " has E2M1 elements, so it must be left out");
  }
  return DType::uint8;
}

nb::object run_quantize(handle x_array, handle format, handle axis, handle given_scale, handle element,
                        handle workspace) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  QuantizeOptions options = {.format = to_format("format", format), .axis = to_int("axis", axis)};
  call.optional_scale(options.scale, "scale", given_scale);
  const QuantizeOutput spec = quantize_output(x, options);
  const Output data = call.allocate({spec.data.shape, to_element(element, options.format)});
  const Output scale = call.allocate(spec.scale);
  nb::object global_scale = nb::none();
  if (spec.global_scale) {
    const Output output = call.allocate(*spec.global_scale);
    global_scale = output.array;
    options.global_scale = output.view;
  }
  call.run(quantize_call(x, data.view, scale.view, options), nb::none(), workspace);
  return nb::make_tuple(data.array, scale.array, global_scale);
}

nb::object run_dequantize(handle quantized, handle out_dtype, handle out_array) {
  Invocation call;
  const Operand x = call.operand("x", quantized);
  const Output out = call.output(out_array, out_dtype, dequantize_output(x));
  call.run(dequantize_call(x, out.view), nb::none());
  return out.array;
}

const Export exports[] = {{"quantize", run_quantize}, {"dequantize", run_dequantize}};

}  // namespace
}  // namespace samebits::python
