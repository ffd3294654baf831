// From a `Config` to its kernel: the name, and the spelling for NVRTC. Both follow from the list in `SB_KERNEL`.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "samebits/kernels.h"

// C++20 has no reflection, but GCC and Clang end a template's signature with its argument, as in "[T = a::B]". They
// may leave out the namespaces that the argument shares with the template, so these two share none.
namespace samebits_signatures {

template <class T>
const char* of_type() {
  return __PRETTY_FUNCTION__;
}

template <auto Value>
const char* of_value() {
  return __PRETTY_FUNCTION__;
}

}  // namespace samebits_signatures

namespace samebits::runtime {

/// A value that is a template argument or a part of one. The two strings are signatures, as above.
struct Field {
  const char* type = nullptr;  // null for a number or a bool
  const char* enumerator = nullptr;
  long number = 0;
  bool is_bool = false;
  std::string_view names = {};  // of a struct's fields, with commas between them
  std::vector<Field> fields = {};
};

template <class T>
Field field_of(const T& value) {
  if constexpr (std::is_integral_v<T>) {
    return {.number = value, .is_bool = std::is_same_v<T, bool>};
  } else if constexpr (std::is_enum_v<T>) {
    static constexpr auto signatures = []<int... I>(std::integer_sequence<int, I...>) {
      return std::array{samebits_signatures::of_value<static_cast<T>(I)>...};
    }(std::make_integer_sequence<int, 24>());
    return {.type = samebits_signatures::of_type<T>(), .enumerator = signatures.at(static_cast<int>(value))()};
  } else {
    return value.apply_to_fields([]<class... Types>(const Types&... fields) -> Field {
      static_assert(std::is_empty_v<T> || (sizeof(Types) + ... + 0) == sizeof(T),
                    "list every field of a Config, and leave no padding: its bytes are its key in the cache");
      return {.type = samebits_signatures::of_type<T>(), .names = T::field_names, .fields = {field_of(fields)...}};
    });
  }
}

Kernel kernel_of(const char* function, const char* header, const Field& config);

template <class Config>
  requires requires { Config::kernel_function; }
Kernel kernel_of(const Config& config) {
  return kernel_of(Config::kernel_function, Config::kernel_header, field_of(config));
}

/// Names a kernel without building any string. It refers to the `Config`.
struct KernelKey {
  Kernel (*namer)(const void* config);  // each type has its own, so two types of Config may have equal bytes
  std::string_view config;

  KernelKey(Kernel (*namer)(const void*), std::string_view config) : namer(namer), config(config) {}
  template <class Config>
  explicit KernelKey(const Config& value)
      : namer([](const void* erased) { return kernel_of(*static_cast<const Config*>(erased)); }),
        config(reinterpret_cast<const char*>(&value), std::is_empty_v<Config> ? 0 : sizeof value) {}

  [[nodiscard]] Kernel kernel() const { return namer(static_cast<const void*>(config.begin())); }
};

}  // namespace samebits::runtime
