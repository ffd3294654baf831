#include "call.h"

#include <cstdint>
#include <utility>

#include "samebits/runtime.h"

namespace samebits::python {
namespace {

const Imported quantized_type("samebits._quantized", "Quantized");

const Framework* framework_of(nb::handle value) {
  const Framework* torch = torch_framework(value);
  return torch != nullptr ? torch : adapted_framework(value);
}

bool is_quantized(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>((*quantized_type).ptr())) != 0;
}

}  // namespace

std::optional<TensorView> Call::optional_input(Name name, nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return input(name, array);
}

std::variant<float, TensorView> Call::number_or_input(Name name, nb::handle value) {
  if (torch_framework(value) == nullptr) {
    if (is_number(value)) return to_float(name, value);
    if (adapted_framework(value) == nullptr) wrong_type(name, value, "a number or an array");
  }
  return input(name, value);
}

Operand Call::operand(const char* name, nb::handle value) {
  if (!is_quantized(value)) return input(name, value);
  static const nb::handle data = interned("data");
  static const nb::handle scale = interned("scale");
  static const nb::handle format = interned("format");
  static const nb::handle axis = interned("axis");
  static const nb::handle global_scale = interned("global_scale");
  return {input({name, "data"}, value.attr(data)), input({name, "scale"}, value.attr(scale)),
          to_format({name, "format"}, value.attr(format)), to_int({name, "axis"}, value.attr(axis)),
          optional_input({name, "global_scale"}, value.attr(global_scale))};
}

Output Call::allocate(const OutputSpec& spec) {
  nb::object array = framework_->empty(first_, device_, spec);
  const MutableTensorView view = borrow("the result", array, Access::fill);
  return {std::move(array), view};
}

Output Call::output(nb::handle out, nb::handle out_dtype, const OutputSpec& spec) {
  const std::optional<DType> dtype = unless_none(to_dtype, "out_dtype", out_dtype);
  if (out.is_none()) return allocate({spec.shape, dtype.value_or(spec.dtype)});

  const MutableTensorView view = borrow("out", out, Access::write);
  if (dtype && *dtype != view.dtype) {
    fail(Error::Kind::type, "out is ", python_name(view.dtype), " and out_dtype is ", python_name(*dtype),
         "; they must agree");
  }
  written_[0] = nb::borrow(out);
  return {nb::borrow(out), view};
}

std::optional<QuantizeOptions> Call::quantization(const OutArguments& wanted) {
  std::optional<Format> format = unless_none(to_format, "out_format", wanted.out_format);
  int axis = -1;
  if (is_quantized(wanted.out)) {
    const Format own = to_format({"out", "format"}, wanted.out.attr("format"));
    if (format && *format != own) {
      fail(Error::Kind::value, "out has format ", own, " and out_format is ", *format, "; they must agree");
    }
    format = own;
    axis = to_int({"out", "axis"}, wanted.out.attr("axis"));
  } else if (format && !wanted.out.is_none()) {
    wrong_type("out", wanted.out, "a samebits.Quantized, since out_format is given");
  }
  const bool has_scale = !wanted.quantize_scale.is_none();
  if (!format) {
    if (has_scale) fail(Error::Kind::value, "quantize_scale is given without out_format; it needs a quantized result");
    return std::nullopt;
  }
  QuantizeOptions how = {.format = *format, .axis = axis};
  if (has_scale) {
    std::visit([&](const auto& scale) { how.scale = scale; }, number_or_input("quantize_scale", wanted.quantize_scale));
  }
  return how;
}

Output Call::quantized_output(const OutArguments& wanted, const OutputSpec& data_spec, const OutputSpec& scale_spec,
                              QuantizeOptions& how, MutableTensorView& scales) {
  if (!wanted.out.is_none()) {
    const MutableTensorView data = output(wanted.out.attr("data"), wanted.out_dtype, data_spec).view;
    written_[1] = wanted.out.attr("scale");
    scales = borrow({"out", "scale"}, written_[1], Access::write);
    if (const nb::object global = wanted.out.attr("global_scale"); !global.is_none()) {
      written_[2] = global;
      how.global_scale = borrow({"out", "global_scale"}, global, Access::write);
    }
    return {nb::borrow(wanted.out), data};
  }
  const Output data = output(wanted.out, wanted.out_dtype, data_spec);
  const Output scale = allocate(scale_spec);
  scales = scale.view;
  if (how.format != Format::nvfp4) return {(*quantized_type)(data.array, scale.array, name_of(how.format)), data.view};
  const Output global = allocate({{}, DType::f32});
  how.global_scale = global.view;
  return {(*quantized_type)(data.array, scale.array, name_of(how.format), nb::arg("global_scale") = global.array),
          data.view};
}

MutableTensorView Call::borrow(Name name, nb::handle array, Access access) {
  const Framework* framework = framework_of(array);
  if (framework == nullptr) wrong_type(name, array, "an array");
  // Another framework's work would be on another stream.
  if (framework_ != nullptr && framework != framework_) {
    wrong_type(name, array, concat("from the same framework as the first operand, a ", nb::inst_name(first_).c_str()));
  }
  if (framework_ == nullptr) framework->check_not_recording();
  Borrowed borrowed = framework->borrow(name, array, access);
  if (framework_ == nullptr) {
    framework_ = framework;
    first_ = nb::borrow(array);
    device_ = borrowed.view.device;
  }
  owners_.at(borrowed_++) = std::move(borrowed.owner);
  return borrowed.view;
}

// It is freed while the kernels may still run. PyTorch and CuPy hand it out again only to later work on this stream.
Workspace Call::workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  const auto words = static_cast<std::int64_t>((bytes + 3) / 4);
  return {.data = allocate({{words}, DType::i32}).view.data, .bytes = bytes};
}

void Call::mark_written() const {
  for (const nb::object& array : written_) {
    if (array.is_valid()) framework_->mark_written(array);
  }
  for (std::size_t i = 0; i < updates_; ++i) framework_->mark_written(updated_[i]);
}

void Call::settle() const {
  if (must_wait_) synchronize(device_);
}

}  // namespace samebits::python
