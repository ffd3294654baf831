// A thread's local memory, for values that are touched too seldom to be worth registers. Left to itself, the compiler
// would keep them in registers, at the cost of a worse schedule for the main loop.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

/// `address` is in one of this thread's variables, and aligned to 16.
SB_INLINE void store_local_f32x4(float* address, const float* values) {
  asm volatile("st.local.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_local(address)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

SB_INLINE void load_local_f32x4(const float* address, float* values) {
  asm volatile("ld.local.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "l"(__cvta_generic_to_local(address))
               : "memory");
}

}  // namespace samebits::ptx
