// Ways to place a tensor in a buffer.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "common/base.h"
#include "samebits/tensor.h"

namespace samebits::test {

struct Layout {
  Dims shape;
  Dims strides;
  i64 origin = 0;  // where the first element lies

  /// Every element's place in the buffer, in row-major order.
  [[nodiscard]] std::vector<i64> offsets() const {
    std::vector<i64> all = {origin};
    for (int axis = 0; axis < shape.rank(); ++axis) {
      std::vector<i64> next;
      for (const i64 offset : all) {
        for (i64 i = 0; i < shape[axis]; ++i) next.push_back(offset + i * strides[axis]);
      }
      all = std::move(next);
    }
    return all;
  }

  /// Elements in the smallest buffer that holds it.
  [[nodiscard]] i64 span() const {
    const std::vector<i64> all = offsets();
    return all.empty() ? 0 : std::ranges::max(all) + 1;
  }

  [[nodiscard]] bool broadcasts() const { return std::ranges::find(strides, 0) != strides.end(); }

  template <class T>
  [[nodiscard]] auto view(T* buffer, DType type, Device device = Device::cpu()) const {
    constexpr bool is_const = std::is_const_v<T>;
    auto* first = reinterpret_cast<std::conditional_t<is_const, const char, char>*>(buffer) + origin * size_of(type);
    return std::conditional_t<is_const, TensorView, MutableTensorView>(first, type, shape, strides, device);
  }
};

inline Layout dense(const Dims& shape) { return {shape, contiguous_strides(shape)}; }

inline std::vector<Layout> layouts() {
  return {
      dense({}),
      dense({3, 0, 5}),
      dense({70001}),
      {{4099}, {1}, 1},                                               // misaligned
      {{37, 64}, {72, 1}},                                            // aligned rows with gaps
      {{37, 67}, {69, 1}},                                            // odd rows
      {{3, 4100}, {4104, 1}},                                         // long rows
      {{130, 67}, {1, 130}},                                          // transposed
      {{2, 3, 17, 16}, {816, 16, 48, 1}},                             // heads and tokens swapped
      {{2, 70, 3, 9}, {1890, 1, 630, 70}},                            // dense along an inner axis
      {{5, 9}, {-20, -2}, 96},                                        // reversed
      {{4, 1, 3, 11}, {0, 12345, 11, 1}},                             // broadcast
      {{6, 10}, {1, 0}},                                              // broadcast along the last axis
      {{2, 2, 2, 2, 2, 2, 2, 2}, {3, 2187, 9, 729, 1, 243, 27, 81}},  // no two axes merge
  };
}

}  // namespace samebits::test
