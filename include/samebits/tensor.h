// Views of the caller's memory. The library never owns a tensor.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>

#include "samebits/dtype.h"
#include "samebits/error.h"

namespace samebits {

/// Where a tensor lives, and so which back end runs the call.
struct Device {
  enum class Kind : unsigned char { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::cuda, .index = index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::cuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A shape, or strides in elements.
class Dims {
 public:
  static constexpr int max_rank = 8;

  constexpr Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  void push_back(std::int64_t value) {
    if (rank_ == max_rank) {
      throw Error(Error::Kind::value, "a tensor has at most " + std::to_string(max_rank) + " dimensions");
    }
    values_[rank_++] = value;
  }

  [[nodiscard]] int rank() const { return rank_; }
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + rank_; }
  friend bool operator==(const Dims& a, const Dims& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

 private:
  std::array<std::int64_t, max_rank> values_{};
  int rank_ = 0;
};

/// Row-major strides without gaps.
inline Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t step = 1;  // wraps for an absurd shape, which every operator then refuses
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(step);
    step *= static_cast<std::uint64_t>(shape[axis]);
  }
  return strides;
}

template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  Dims shape;
  Dims strides;  ///< in elements
  Device device;

  BasicTensorView() = default;
  BasicTensorView(Void* data, DType dtype, const Dims& shape, Device device = Device::cpu())
      : BasicTensorView(data, dtype, shape, contiguous_strides(shape), device) {}
  BasicTensorView(Void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = Device::cpu())
      : data(data), dtype(dtype), shape(shape), strides(strides), device(device) {}
  /// An output may serve as an input.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicTensorView(const BasicTensorView<Other>& other)
      : BasicTensorView(other.data, other.dtype, other.shape, other.strides, other.device) {}

  [[nodiscard]] int rank() const { return shape.rank(); }
  [[nodiscard]] std::int64_t elements() const {
    std::int64_t count = 1;
    for (const std::int64_t extent : shape) count *= extent;
    return count;
  }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

/// An input of `gemm` or `attention`: a plain tensor, or quantized elements with their scale.
struct Operand {
  TensorView data;
  Format format = Format::plain;
  std::optional<TensorView> scale;         ///< on the device of `data`
  int axis = -1;                           ///< along which a block-scaled format's values share a scale
  std::optional<TensorView> global_scale;  ///< one FP32, which `nvfp4` needs and no other format has

  template <class Void>
  Operand(const BasicTensorView<Void>& plain) : data(plain) {}
  Operand(const TensorView& data, const TensorView& scale, Format format, int axis = -1,
          const std::optional<TensorView>& global_scale = std::nullopt)
      : data(data), format(format), scale(scale), axis(axis), global_scale(global_scale) {}
};

/// The shape and default type of an operator's output.
struct OutputSpec {
  Dims shape;
  DType dtype = DType::f32;
};

}  // namespace samebits
