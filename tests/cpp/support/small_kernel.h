#pragma once

#include <vector>

#include "ops/repack/repack.h"

namespace samebits::test {

/// A kernel that compiles quickly. There is one for each element size.
inline Kernel small_kernel(DType type = DType::e4m3) {
  std::vector<Kernel> kernels;
  ops::repack::list_kernels({.dtype = type, .shape = {1, 1, 2, 3}, .stride = {0, 0, 3, 1}}, kernels);
  return kernels.at(0);
}

}  // namespace samebits::test
