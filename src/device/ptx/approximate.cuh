// The special-function unit (MUFU). Its results may differ between GPU generations. cpu/approximate.h models the
// H100's.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

SB_INLINE float exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SB_INLINE float log2(float x) {
  float y = 0;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SB_INLINE float tanh(float x) {
  float y = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SB_INLINE float reciprocal(float x) {
  float y = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SB_INLINE float reciprocal_sqrt(float x) {
  float y = 0;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 2^−20 from −π to π, as is `cos`.
SB_INLINE float sin(float x) {
  float y = 0;
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

SB_INLINE float cos(float x) {
  float y = 0;
  asm("cos.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace samebits::ptx
