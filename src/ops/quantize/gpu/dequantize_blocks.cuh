// Dequantizes every block-scaled format. Neighbouring threads write neighbouring runs, whichever way the blocks lie.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/quantize/common/block_scale.h"
#include "ops/quantize/common/config.h"
#include "ops/quantize/gpu/packed_run.cuh"

namespace samebits::ops::quantize {

/// A cell's elements and scales in registers. `load` converts nothing, so it does not wait for the memory.
template <DequantizeBlocksConfig C>
class LoadedCell {
 public:
  SB_INLINE void load(const BlocksParams& params, i64 index) {
    const Cells& cells = params.cells;
    const Cell cell = cells[index];
    values_ = cell.first.values;
    length_ = static_cast<int>(cell.length);
    rows_ = C.across ? cell.rows : 1;
    if constexpr (C.across) {
      scales_.load(params.scale, cell.first.scale, cells.along.scale, length_);
    } else {
      scale_ = static_cast<const decltype(code_of<scale>())*>(params.scale)[cell.first.scale];
    }
#pragma unroll
    for (int row = 0; row < C.rows(); ++row) {
      if (row < rows_)
        elements_[row].load(params.data, cell.first.data + row * cells.down.data, cells.along.data, length_);
    }
  }

  /// Does nothing unless a cell was loaded.
  SB_INLINE void store(const BlocksParams& params, float global_scale) const {
    const Cells& cells = params.cells;
#pragma unroll
    for (int row = 0; row < C.rows(); ++row) {
      if (row >= rows_) return;
      PackedRun<C.values> values;
      values.fill([&](int i) {
        return dequantized(C.format, elements_[row][i], C.across ? scales_[i] : ptx::widen<scale>(scale_),
                           global_scale);
      });
      values.store(params.values, values_ + row * cells.down.values, cells.along.values, length_);
    }
  }

 private:
  static constexpr DType scale = scale_type(C.format);

  i64 values_;
  int length_;
  int rows_ = 0;
  PackedRun<C.element> elements_[C.rows()];
  PackedRun<scale> scales_;  // across blocks
  u32 scale_;                // along one
};

template <DequantizeBlocksConfig C>
__global__ void __launch_bounds__(cell_threads) dequantize_blocks(const __grid_constant__ BlocksParams params) {
  ptx::pdl_wait_and_launch_dependents();
  const float global_scale = C.format == Format::nvfp4 ? *params.global_scale : 1.0F;
  const i64 count = params.cells.count;
  constexpr i64 at_once = i64{C.batch()} * cell_threads;

#pragma unroll 1
  for (i64 first = blockIdx.x * at_once + threadIdx.x; first < count; first += gridDim.x * at_once) {
    LoadedCell<C> cells[C.batch()];
#pragma unroll
    for (int i = 0; i < C.batch(); ++i) {
      if (const i64 index = first + i64{i} * cell_threads; index < count) cells[i].load(params, index);
    }
#pragma unroll
    for (int i = 0; i < C.batch(); ++i) cells[i].store(params, global_scale);
  }
}

}  // namespace samebits::ops::quantize
