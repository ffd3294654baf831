// Global memory that only passes through L2, so that it pushes nothing out of L1.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

SB_INLINE void store_f32x4(void* address, const float* values) {
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

SB_INLINE void load_f32x4(const void* address, float* values) {
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "l"(address)
               : "memory");
}

}  // namespace samebits::ptx
