#pragma once

#include "common/base.h"
#include "ops/quantize/schedule.h"

namespace samebits::ops::quantize {

// One block to an SM, each with enough loads in flight to fill its share of the memory bus.
inline constexpr int threads = 1024;
inline constexpr int max_blocks = 256;
inline constexpr int run_length = 8;  // a thread's unit of work: 8, 16 or 32 bytes

/// Finds each block's largest finite magnitude.
struct MeasureConfig {
  DType from = DType::f32;
};

struct MeasureParams {
  Walk walk;
  const void* from = nullptr;
  u32* maxima = nullptr;  // one for each block, as FP32 bits
};

/// Quantizes or dequantizes.
struct ConvertConfig {
  DType from = DType::f32;
  DType to = DType::f32;
};

/// Where the scale comes from: the first of these that is present.
struct ScaleSource {
  const u32* maxima = nullptr;
  int maxima_count = 0;
  const float* on_device = nullptr;
  float number = 1.0F;
};

struct ConvertParams {
  Walk walk;
  const void* from = nullptr;
  void* to = nullptr;
  ScaleSource scale;
  float* scale_out = nullptr;  // optional
};

}  // namespace samebits::ops::quantize
