#pragma once

#include "ops/repack/gpu/config.h"
#include "runtime/kernel_of.h"

namespace samebits::test {

/// A kernel that compiles quickly. There is one for each element size.
inline Kernel small_kernel(DType type = DType::e4m3) { return runtime::kernel_of(ops::repack::Config{size_of(type)}); }

}  // namespace samebits::test
