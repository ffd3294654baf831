// Plain types that host code and kernels share. Kernels compile without the standard library, which saves NVRTC
// half a second a kernel, so this file and everything that a kernel includes stays free of it.
#pragma once

#include "samebits/dtype.h"

// NVRTC runs with -default-device, and constexpr functions serve both sides, so shared code needs no annotation.

// Marks every member function of a type that kernels take as a template argument, such as a `Config` or a `TileShape`.
// Such an argument is an object in global memory, and whether a call on it is folded or loads its fields at run time is
// up to the optimizer. So in a kernel the call must be a constant expression, and anything else fails to compile. The
// host plans with the same functions, on values that it knows only at run time.
#ifdef __CUDACC__
#define SB_CONSTEVAL [[nodiscard]] consteval
#else
#define SB_CONSTEVAL [[nodiscard]] constexpr
#endif

// Ends a `Config`, with its kernel (from `samebits::ops` on), that kernel's header, and every field in order. A struct
// inside a `Config` has `SB_FIELDS` alone. A field that is left out fails to compile: see runtime/kernel_of.h.
#ifdef __CUDACC__
#define SB_FIELDS(...) static_assert(true)
#define SB_KERNEL(...) static_assert(true)
#else
#define SB_FIELDS(...)                                                               \
  auto apply_to_fields(const auto& function) const { return function(__VA_ARGS__); } \
  static constexpr const char* field_names = #__VA_ARGS__
#define SB_KERNEL(function, header, ...)                    \
  static constexpr const char* kernel_function = #function; \
  static constexpr const char* kernel_header = header;      \
  SB_FIELDS(__VA_ARGS__)
#endif

namespace samebits {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i64 = long;
static_assert(sizeof(i64) == 8);

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// Values in one element.
constexpr int values_in(DType type) { return type == DType::e2m1x2 ? 2 : 1; }

/// An optional vector whose element type is known only at run time.
struct Vector {
  const void* data = nullptr;
  i64 stride = 0;  // in elements
  DType dtype = DType::f32;

  constexpr explicit operator bool() const { return data != nullptr; }

  /// The int32 or int64 that lies `offset` elements past the first.
  [[nodiscard]] constexpr i64 index_at(i64 offset) const {
    return dtype == DType::i64 ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }

  /// Entry `i` of an int32 or int64 vector, or `absent` if there is no vector.
  [[nodiscard]] constexpr i64 index_or(i64 i, i64 absent) const {
    return data != nullptr ? index_at(i * stride) : absent;
  }

  /// Entry `i` of an FP32 vector, or `absent` if there is no vector.
  [[nodiscard]] constexpr float f32_or(i64 i, float absent) const {
    return data != nullptr ? static_cast<const float*>(data)[i * stride] : absent;
  }
};

/// A four-dimensional view, which is what an operator's checks reduce a tensor to.
struct View4 {
  void* data = nullptr;
  DType dtype = DType::f32;
  i64 shape[4] = {};
  i64 stride[4] = {};  // in elements; 0 along a broadcast axis
};

/// The driver's opaque description of a tensor for the TMA unit.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace samebits
