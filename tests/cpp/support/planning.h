// What the tests of pure planning share.
#pragma once

#include <random>

#include "runtime/plan.h"
#include "samebits/tensor.h"

namespace samebits {

using runtime::kernel_of;

inline constexpr runtime::GpuTraits h100 = {.sms = 132, .l2_bytes = 50 << 20};

class Random {
 public:
  int operator()(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }

 private:
  std::mt19937 engine_{1};
};

inline MutableTensorView view(DType type, const Dims& shape) { return {nullptr, type, shape, Device::cuda()}; }

}  // namespace samebits
