// Shared memory, by 32-bit address.
#pragma once

#include "device/ptx/grid.cuh"
#include "device/ptx/mma.cuh"

namespace samebits::ptx {

/// The start of the block's dynamic shared memory, aligned for any swizzle.
SB_INLINE u32 shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared));
}

SB_INLINE void store_u8(u32 address, u32 value) {
  asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

SB_INLINE void store_u16(u32 address, u32 value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(static_cast<u16>(value)) : "memory");
}

SB_INLINE void store_u32(u32 address, u32 value) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

SB_INLINE void store_f32(u32 address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

SB_INLINE void store_f32x2(u32 address, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(x), "f"(y) : "memory");
}

SB_INLINE void store_f32x4(u32 address, const float* values) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

SB_INLINE void store_u32x4(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

/// Sets 16 bytes to copies of `word`.
SB_INLINE void fill_16_bytes(u32 address, u32 word) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(address), "r"(word) : "memory");
}

SB_INLINE u32 load_u8(u32 address) {
  u32 value = 0;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

SB_INLINE u32 load_u16(u32 address) {
  u32 value = 0;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

SB_INLINE u32 load_u32(u32 address) {
  u32 value = 0;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

SB_INLINE void load_u32x2(u32 address, u32* words) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
}

SB_INLINE float load_f32(u32 address) {
  float value = 0;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

SB_INLINE void load_f32x2(u32 address, float* values) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(values[0]), "=f"(values[1]) : "r"(address) : "memory");
}

SB_INLINE void load_f32x4(u32 address, float* values) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(address)
               : "memory");
}

SB_INLINE void load_u32x4(u32 address, u32 (&words)[4]) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Four matrices of 8 rows of 16 bytes. Lane 8i + r gives the address of row r of matrix i, and word i of lane 4r + c
// is word c of that row.

SB_INLINE void stmatrix(u32 address, const u32 (&words)[4]) {
  if constexpr (capability >= 90) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    const auto lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_u32(__shfl_sync(~0U, address, 8 * i + lane / 4) + lane % 4 * 4, words[i]);
  }
}

/// Each matrix is transposed first, as 8 × 8 halves of a word.
SB_INLINE void ldmatrix_trans(u32 address, u32 (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

SB_INLINE void stmatrix_trans(u32 address, const u32 (&words)[4]) {
  if constexpr (capability >= 90) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    stmatrix(address, {movmatrix_trans(words[0]), movmatrix_trans(words[1]), movmatrix_trans(words[2]),
                       movmatrix_trans(words[3])});
  }
}

SB_INLINE void ldmatrix(u32 address, u32 (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

}  // namespace samebits::ptx
