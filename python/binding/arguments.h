// Reads the arguments that are not arrays. Each refusal names its argument, which nanobind's own casts can't do.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "binding/dlpack.h"
#include "samebits/activation.h"
#include "samebits/gemm.h"
#include "samebits/tensor.h"
#include "samebits/text.h"

namespace samebits::python {

namespace nb = nanobind;

/// An element type as the frameworks name it, and as DLPack codes it.
struct ElementType {
  DType dtype;
  const char* name;
  dlpack::Code code;
  int lanes = 1;  // values in an element
};

/// In the order of `DType`.
inline constexpr std::array<ElementType, 17> element_types = {{
    {DType::bf16, "bfloat16", dlpack::Code::bfloat},
    {DType::f16, "float16", dlpack::Code::ieee_float},
    {DType::f32, "float32", dlpack::Code::ieee_float},
    {DType::e4m3, "float8_e4m3fn", dlpack::Code::float8_e4m3fn},
    {DType::e5m2, "float8_e5m2", dlpack::Code::float8_e5m2},
    {DType::i32, "int32", dlpack::Code::integer},
    {DType::i64, "int64", dlpack::Code::integer},
    {DType::e8m0, "float8_e8m0fnu", dlpack::Code::float8_e8m0fnu},
    {DType::e2m1x2, "float4_e2m1fn_x2", dlpack::Code::float4_e2m1fn, 2},
    {DType::uint8, "uint8", dlpack::Code::unsigned_integer},
    {DType::boolean, "bool", dlpack::Code::boolean},
    {DType::f64, "float64", dlpack::Code::ieee_float},
    {DType::int8, "int8", dlpack::Code::integer},
    {DType::int16, "int16", dlpack::Code::integer},
    {DType::uint16, "uint16", dlpack::Code::unsigned_integer},
    {DType::uint32, "uint32", dlpack::Code::unsigned_integer},
    {DType::uint64, "uint64", dlpack::Code::unsigned_integer},
}};

inline const char* python_name(DType dtype) { return element_types[static_cast<int>(dtype)].name; }

/// An argument's name. `field` is set for a part of one, as in "a.scale".
struct Name {
  const char* argument;
  const char* field = nullptr;

  Name(const char* argument, const char* field = nullptr) : argument(argument), field(field) {}
  friend std::ostream& operator<<(std::ostream& out, Name name) {
    return name.field != nullptr ? out << name.argument << '.' << name.field : out << name.argument;
  }
};

/// A string that lives as long as the process, for looking an attribute up without hashing its name again.
inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

/// An attribute of a module, imported on first use and then kept for good. The GIL guards it: a function's own static
/// would hold a second lock while an import gives the GIL up, and could deadlock.
class Imported {
 public:
  constexpr Imported(const char* module, const char* attribute) noexcept : module_(module), attribute_(attribute) {}
  nb::handle operator*() const;

 private:
  const char* module_;
  const char* attribute_;
  mutable PyObject* value_ = nullptr;
};

[[noreturn]] void wrong_type(Name name, nb::handle value, std::string_view expected);
[[noreturn]] void unsupported_dtype(Name name, nb::handle dtype);

/// Arrays are not numbers: reading one would wait for its device.
bool is_number(nb::handle value);

bool to_flag(Name name, nb::handle value);
double to_double(Name name, nb::handle value);
inline float to_float(Name name, nb::handle value) { return static_cast<float>(to_double(name, value)); }
std::int64_t to_int64(Name name, nb::handle value);
/// A signed or an unsigned integer, of which only the bits count.
std::int64_t to_64_bits(Name name, nb::handle value);
int to_int(Name name, nb::handle value);
std::string_view to_text(Name name, nb::handle value);
DType to_dtype(Name name, nb::handle value);
Format to_format(Name name, nb::handle value);
/// `None`, a name, or a `samebits.Activation`.
Activation to_activation(nb::handle value);
/// A field of a `samebits.Tuning`, or 0 if it is `None`.
int tuned(nb::handle tuning, const char* field);
GemmTuning to_gemm_tuning(nb::handle tuning);
Dims to_dims(Name name, nb::handle value);

nb::tuple to_tuple(const Dims& dims);

/// `read(name, value)`, unless the value is `None`.
template <class Read>
auto unless_none(Read read, Name name, nb::handle value) -> std::optional<decltype(read(name, value))> {
  if (value.is_none()) return std::nullopt;
  return read(name, value);
}

template <class T>
T to_choice(Name name, nb::handle value, std::initializer_list<std::pair<std::string_view, T>> choices) {
  const std::string_view text = to_text(name, value);
  for (const auto& [spelling, choice] : choices) {
    if (text == spelling) return choice;
  }
  std::string spellings;
  for (const auto& choice : choices) spellings += concat(spellings.empty() ? "'" : " or '", choice.first, "'");
  fail(Error::Kind::value, name, " is '", text, "'; it must be ", spellings);
}

}  // namespace samebits::python
