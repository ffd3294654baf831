#include "binding/arguments.h"

#include <utility>

namespace samebits::python {
namespace {

const Imported real_type("numbers", "Real");
const Imported integral_type("numbers", "Integral");
const Imported dtype_name("samebits._frameworks", "dtype_name");
const Imported activation_type("samebits.ops.options", "Activation");
const Imported tuning_type("samebits.ops.options", "Tuning");

ActivationKind to_activation_kind(Name name, nb::handle value) {
  using enum ActivationKind;
  return to_choice<ActivationKind>(name, value,
                                   {{"relu", relu},
                                    {"gelu", gelu},
                                    {"gelu_tanh", gelu_tanh},
                                    {"silu", silu},
                                    {"sigmoid", sigmoid},
                                    {"softcap", softcap},
                                    {"swiglu", swiglu},
                                    {"geglu", geglu},
                                    {"geglu_tanh", geglu_tanh}});
}

bool is_integer(nb::handle value) {
  return !PyBool_Check(value.ptr()) && (PyLong_Check(value.ptr()) || nb::isinstance(value, *integral_type));
}

}  // namespace

nb::handle Imported::operator*() const {
  if (value_ == nullptr) value_ = nb::getattr(nb::module_::import_(module_), attribute_).release().ptr();
  return value_;
}

void wrong_type(Name name, nb::handle value, std::string_view expected) {
  fail(Error::Kind::type, name, " is of type ", nb::inst_name(value).c_str(), "; it must be ", expected);
}

void unsupported_dtype(Name name, nb::handle dtype) {
  std::string names;
  for (const ElementType& type : element_types) names += concat(names.empty() ? "" : ", ", type.name);
  fail(Error::Kind::type, name, " is ", nb::str(dtype).c_str(), "; samebits knows only ", names);
}

bool is_number(nb::handle value) {
  if (PyBool_Check(value.ptr())) return false;
  return PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()) || nb::isinstance(value, *real_type);
}

bool to_flag(Name name, nb::handle value) {
  if (!PyBool_Check(value.ptr())) wrong_type(name, value, "True or False");
  return value.is(Py_True);
}

double to_double(Name name, nb::handle value) {
  if (!is_number(value)) wrong_type(name, value, "a number");
  double number = 0;
  if (!nb::try_cast(value, number)) fail(Error::Kind::value, name, " is too large; it must fit a float");
  return number;
}

std::int64_t to_int64(Name name, nb::handle value) {
  if (!is_integer(value)) wrong_type(name, value, "an integer");
  std::int64_t number = 0;
  if (!nb::try_cast(value, number)) {
    fail(Error::Kind::value, name, " is ", nb::str(value).c_str(), "; it must fit 64 bits");
  }
  return number;
}

std::int64_t to_64_bits(Name name, nb::handle value) {
  std::uint64_t bits = 0;
  return is_integer(value) && nb::try_cast(value, bits) ? static_cast<std::int64_t>(bits) : to_int64(name, value);
}

int to_int(Name name, nb::handle value) {
  const std::int64_t number = to_int64(name, value);
  if (!std::in_range<int>(number)) fail(Error::Kind::value, name, " is ", number, "; it must fit 32 bits");
  return static_cast<int>(number);
}

std::string_view to_text(Name name, nb::handle value) {
  if (!PyUnicode_Check(value.ptr())) wrong_type(name, value, "a string");
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

DType to_dtype(Name name, nb::handle value) {
  if (PyType_GetSlot(Py_TYPE(value.ptr()), Py_tp_hash) == reinterpret_cast<void*>(PyObject_HashNotImplemented)) {
    wrong_type(name, value, "a dtype or its name");
  }
  const nb::object spelling = (*dtype_name)(value);
  const std::string_view text = to_text(name, spelling);
  for (const ElementType& type : element_types) {
    if (text == type.name) return type.dtype;
  }
  unsupported_dtype(name, value);
}

Format to_format(Name name, nb::handle value) {
  const auto choice = [](Format format) { return std::pair<std::string_view, Format>(name_of(format), format); };
  using enum Format;
  return to_choice<Format>(name, value,
                           {choice(fp8_tensor), choice(fp8_row), choice(fp8_1x128), choice(fp8_128x128), choice(mxfp8),
                            choice(mxfp4), choice(nvfp4)});
}

Activation to_activation(nb::handle value) {
  if (value.is_none()) return {};
  if (PyUnicode_Check(value.ptr())) return {.kind = to_activation_kind("activation", value)};
  if (!nb::isinstance(value, *activation_type)) wrong_type("activation", value, "a name or a samebits.Activation");
  const std::optional<float> limit = unless_none(to_float, {"activation", "limit"}, value.attr("limit"));
  if (limit && !(*limit > 0))
    fail(Error::Kind::value, "activation.limit is ", *limit, "; it must be positive, or None");
  return {.kind = to_activation_kind({"activation", "kind"}, value.attr("kind")),
          .slope = to_float({"activation", "slope"}, value.attr("slope")),
          .limit = limit.value_or(0.0F),
          .up_offset = to_float({"activation", "up_offset"}, value.attr("up_offset")),
          .interleaved = to_flag({"activation", "interleaved"}, value.attr("interleaved"))};
}

int tuned(nb::handle tuning, const char* field) {
  if (tuning.is_none()) return 0;
  if (!nb::isinstance(tuning, *tuning_type)) wrong_type("tuning", tuning, "a samebits.Tuning");
  return to_int({"tuning", field}, tuning.attr(field));
}

GemmTuning to_gemm_tuning(nb::handle tuning) {
  if (tuning.is_none()) return {};
  GemmTuning result = {.block_m = tuned(tuning, "block_m"),
                       .block_n = tuned(tuning, "block_n"),
                       .cluster_m = tuned(tuning, "cluster_m"),
                       .cluster_n = tuned(tuning, "cluster_n"),
                       .fallback_m = tuned(tuning, "fallback_m"),
                       .fallback_n = tuned(tuning, "fallback_n")};
  if (const nb::object scheduler = tuning.attr("scheduler"); !scheduler.is_none()) {
    result.scheduler = to_choice<GemmScheduler>({"tuning", "scheduler"}, scheduler,
                                                {{"fixed", GemmScheduler::fixed}, {"queue", GemmScheduler::queue}});
  }
  return result;
}

Dims to_dims(Name name, nb::handle value) {
  if (PySequence_Check(value.ptr()) == 0) wrong_type(name, value, "a sequence of integers");
  Dims dims;
  for (const nb::handle extent : value) dims.push_back(to_int64(name, extent));
  return dims;
}

nb::tuple to_tuple(const Dims& dims) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(dims.rank()));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.rank(); ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  }
  return tuple;
}

}  // namespace samebits::python
