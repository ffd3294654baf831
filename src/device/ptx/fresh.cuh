// For kernels that are short of registers.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

/// `threadIdx.x`, read anew. The compiler then can't move what follows from it out of a loop, and spill it.
SB_INLINE int fresh_thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0);
  return index;
}

}  // namespace samebits::ptx
