#pragma once

#include "common/base.h"
#include "common/blocks.h"
#include "ops/quantize/common/cells.h"
#include "ops/quantize/common/walk.h"

namespace samebits::ops::quantize {

// One block to an SM, each with enough loads in flight to fill its share of the memory bus.
inline constexpr int threads = 1024;
inline constexpr int max_blocks = 256;
inline constexpr int run_length = 8;  // a thread's unit of work: 8, 16 or 32 bytes

/// Finds each block's largest finite magnitude.
struct MeasureConfig {
  DType from = DType::f32;

  SB_KERNEL(quantize::quantize_measure, "ops/quantize/gpu/tensor.cuh", from);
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

  SB_KERNEL(quantize::quantize_convert, "ops/quantize/gpu/tensor.cuh", from, to);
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

/// Writes NVFP4's global scale, once, where every block of the next kernel reads it.
struct GlobalScaleConfig {
  Format format = Format::nvfp4;

  SB_KERNEL(quantize::quantize_global_scale, "ops/quantize/gpu/tensor.cuh", format);
};

struct GlobalScaleParams {
  ScaleSource scale;
  float* out = nullptr;
};

// The kernels of the block-scaled formats run many small thread blocks, so that some load while others compute.
inline constexpr int cell_threads = 256;
inline constexpr int runs_in_flight = 4;    // in a thread that dequantizes
inline constexpr int long_run_length = 16;  // in a thread that quantizes: the shortest block, and 16 bytes of FP8

/// A team of threads quantizes each block. Each member keeps its runs in registers while the team agrees on a scale.
struct QuantizeBlocksConfig {
  Format format = Format::mxfp8;
  DType values = DType::f32;
  DType element = DType::e4m3;

  SB_KERNEL(quantize::quantize_blocks, "ops/quantize/gpu/quantize_blocks.cuh", format, values, element);

  SB_CONSTEVAL int held_runs() const {
    if (block_length(format) == 0 || block_rows(format) > 1) return 4;
    return lesser(block_length(format) / long_run_length, 2);
  }

  SB_CONSTEVAL int held_values() const { return held_runs() * long_run_length; }
  /// The threads of a team, or 0 where that follows from the row's length.
  SB_CONSTEVAL int fixed_team() const { return block_length(format) * block_rows(format) / held_values(); }
};

/// The threads that share a row in `fp8_row`: a power of two. A row that they can't hold is read twice.
constexpr int row_team(int held_values, i64 length) {
  int team = 1;
  while (team < cell_threads && i64{team} * held_values < length) team *= 2;
  return team;
}

struct DequantizeBlocksConfig {
  Format format = Format::mxfp8;
  DType values = DType::f32;
  DType element = DType::e4m3;
  bool across = false;  // a run crosses blocks, and so has a scale for each value

  SB_KERNEL(quantize::dequantize_blocks, "ops/quantize/gpu/dequantize_blocks.cuh", format, values, element, across);

  /// The runs of a cell. With the cells that a thread takes at once, they make `runs_in_flight`.
  SB_CONSTEVAL int rows() const { return across ? runs_in_flight : 1; }
  SB_CONSTEVAL int batch() const { return runs_in_flight / rows(); }
};

struct BlocksParams {
  Cells cells;
  void* values = nullptr;
  void* data = nullptr;
  void* scale = nullptr;
  const float* global_scale = nullptr;
};

}  // namespace samebits::ops::quantize
