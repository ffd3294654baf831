// One warp's matrix products (mma.sync), on blocks of 16 × 16 in registers.
//
// Lane 4r + c holds columns 2c and 2c + 1 of row r in each quarter of 8 × 8. The quarters come in the order upper left,
// lower left, upper right, lower right: a word each of 16-bit elements, or two FP32 sums.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

/// d += a · bᵀ
template <DType Type>
SB_INLINE void mma(float (&d)[8], const u32 (&a)[4], const u32 (&b)[4]) {
  static_assert(is_16_bit(Type));
#define SB_MMA(TYPES)                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : "+f"(d[first]), "+f"(d[first + 1]), "+f"(d[first + 2]), "+f"(d[first + 3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[half + 2]))
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = 4 * half;
    if constexpr (Type == DType::bf16) SB_MMA("bf16.bf16");
    if constexpr (Type == DType::f16) SB_MMA("f16.f16");
  }
#undef SB_MMA
}

/// One quarter, transposed.
SB_INLINE u32 movmatrix_trans(u32 word) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

}  // namespace samebits::ptx
