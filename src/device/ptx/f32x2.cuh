// Two FP32 operations at once: one instruction from sm_100 on, and two before that, with the same bits.
//
// There is no paired sum, on purpose. ptxas fuses one with the paired product before it, even under --fmad=false.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

struct Pair {
  float x;
  float y;
};

SB_INLINE Pair multiply(Pair a, Pair b) {
#if __CUDA_ARCH__ >= 1000
  Pair d;
  asm("{ .reg .b64 a, b; mov.b64 a, {%2, %3}; mov.b64 b, {%4, %5}; mul.rn.f32x2 a, a, b; mov.b64 {%0, %1}, a; }"
      : "=f"(d.x), "=f"(d.y)
      : "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y));
  return d;
#else
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y)};
#endif
}

/// a · b + c, rounded once.
SB_INLINE Pair fused(Pair a, Pair b, Pair c) {
#if __CUDA_ARCH__ >= 1000
  asm("{ .reg .b64 a, b, c; mov.b64 a, {%2, %3}; mov.b64 b, {%4, %5}; mov.b64 c, {%0, %1};"
      "  fma.rn.f32x2 c, a, b, c; mov.b64 {%0, %1}, c; }"
      : "+f"(c.x), "+f"(c.y)
      : "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y));
  return c;
#else
  return {__fmaf_rn(a.x, b.x, c.x), __fmaf_rn(a.y, b.y, c.y)};
#endif
}

}  // namespace samebits::ptx
