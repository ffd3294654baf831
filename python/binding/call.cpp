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
  if (!PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>((*quantized_type).ptr()))) {
    return input(name, value);
  }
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
  nb::object array = framework_->empty(first_, spec);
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
  written_ = out;
  return {nb::borrow(out), view};
}

MutableTensorView Call::borrow(Name name, nb::handle array, Access access) {
  const Framework* framework = framework_of(array);
  if (framework == nullptr) wrong_type(name, array, "an array");
  // Another framework's work would be on another stream.
  if (framework_ != nullptr && framework != framework_) {
    wrong_type(name, array, concat("from the same framework as the first operand, a ", nb::inst_name(first_).c_str()));
  }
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

void Call::settle() const {
  if (must_wait_) synchronize(device_);
}

}  // namespace samebits::python
