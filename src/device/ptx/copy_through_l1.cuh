// cp.async of any size. Only 16 bytes can bypass L1, as those of copy.cuh do.
#pragma once

#include "device/ptx/copy.cuh"

namespace samebits::ptx {

/// Copies 4, 8 or 16 bytes. Unless `valid`, it reads nothing and writes zeros.
template <int Bytes>
SB_INLINE void cp_async_or_zero(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes), "r"(valid ? Bytes : 0)
               : "memory");
}

}  // namespace samebits::ptx
