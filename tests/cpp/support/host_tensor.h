// Floating-point tensors in host memory.
#pragma once

#include <cmath>
#include <random>
#include <type_traits>
#include <vector>

#include "cpu/formats.h"
#include "samebits/tensor.h"

namespace samebits::test {

/// Dense, and filled with a byte that no test's result is made of.
struct HostTensor {
  static constexpr u8 guard = 0xA5;

  DType dtype;
  Dims shape;
  std::vector<u8> bytes;

  HostTensor(DType dtype, const Dims& shape) : dtype(dtype), shape(shape), bytes(size() * size_of(dtype), guard) {}

  static HostTensor normal(DType dtype, const Dims& shape, unsigned seed, float mean = 0) {
    HostTensor tensor(dtype, shape);
    std::mt19937 random(seed);
    std::normal_distribution<float> distribution(mean);
    for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, distribution(random));
    return tensor;
  }

  static HostTensor filled(DType dtype, const Dims& shape, float value) {
    HostTensor tensor(dtype, shape);
    for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, value);
    return tensor;
  }

  [[nodiscard]] i64 size() const { return TensorView(nullptr, dtype, shape).elements(); }
  [[nodiscard]] float operator[](i64 i) const { return cpu::load(bytes.data(), dtype, i); }
  [[nodiscard]] std::vector<double> values() const {
    std::vector<double> all(size());
    for (i64 i = 0; i < size(); ++i) all[i] = (*this)[i];
    return all;
  }
  void set(i64 i, float value) { cpu::store(bytes.data(), dtype, i, value); }
  [[nodiscard]] bool untouched() const { return bytes == std::vector<u8>(bytes.size(), guard); }

  [[nodiscard]] TensorView view() const { return {bytes.data(), dtype, shape}; }
  [[nodiscard]] MutableTensorView output() { return {bytes.data(), dtype, shape}; }
};

/// `count` entries along `axis`, from `first` on.
template <class Void>
BasicTensorView<Void> slice(BasicTensorView<Void> view, int axis, i64 first, i64 count) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const u8, u8>;
  view.data = static_cast<Byte*>(view.data) + first * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = count;
  return view;
}

/// ‖actual − expected‖ / ‖expected‖.
inline double relative_error(const HostTensor& actual, const std::vector<double>& expected) {
  double error = 0;
  double norm = 0;
  for (i64 i = 0; i < actual.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  return std::sqrt(error / norm);
}

}  // namespace samebits::test
