#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

/// `static_cast<int>`, for a 64-bit field in memory, such as an extent of a `View4`.
///
/// From sm_100 on, NVRTC 13.0 miscompiles the plain cast where it loads the field together with its neighbour. It takes
/// any sum with the result to be 0 or −1, and so turns `max(extent - offset, 0)` into 0. NVRTC 13.4 does not.
SB_INLINE int narrow(i64 value) {
  if constexpr (!on_blackwell) return static_cast<int>(value);
  int low = 0;
  asm("cvt.u32.u64 %0, %1;" : "=r"(low) : "l"(value));
  return low;
}

}  // namespace samebits::ptx
