// Turns a slab of FP8 keys or values, as they lie in memory, into its part of a stage. Lane l reads the slab's row l.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/convert.cuh"
#include "device/ptx/shared.cuh"
#include "ops/attention/config.h"

namespace samebits::ops::attention {

/// Widens each element to the stage's 16-bit type.
template <core::TileShape Slab, core::TileShape Stage>
SB_INLINE void widen_slab(u32 from, u32 stage, int slab) {
  const u32 lane = core::lane_index();
#pragma unroll 2
  for (int column = 0; column < Slab.columns; column += 16) {
    u32 bytes[4];
    ptx::load_u32x4(from + Slab.offset(lane, column), bytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::widen_pair<Slab.dtype, Stage.dtype>(bytes[2 * half + i / 2] >> i % 2 * 16);
      ptx::store_u32x4(stage + Stage.offset(slab * Slab.rows + lane, 2 * column + 16 * half), pairs);
    }
  }
}

/// Transposes, with the keys in the order of transpose.cuh. A transposing load of 16-bit pairs gives lane 4g + c two
/// columns, 2g and 2g + 1, of keys 2c and 2c + 1. Two such words hold each column's keys 2c, 2c + 1, 2c + 8 and 2c + 9.
template <core::TileShape Slab, core::TileShape Stage>
SB_INLINE void transpose_slab(u32 from, u32 stage, int slab) {
  const u32 lane = core::lane_index();
  // Eight even columns would meet in four banks' worth of the swizzle, so the last four swap with their odd neighbours.
  const u32 first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const u32 second_bytes = first_bytes ^ 0x1111;
  const u32 row = lane % 8 * 2 + (lane / 8 + lane % 8 / 4) % 2;
  const u32 to = stage + Stage.offset(row, slab * Slab.rows + lane / 16 * 16);
#pragma unroll
  for (int first = 0; first < Slab.columns; first += 32) {
    u32 keys[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) ptx::load_transposed_matrices(from + Slab.offset(lane, first + 16 * i), keys[i]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32(&words)[4] = keys[i];
      const u32 columns[4] = {__byte_perm(words[0], words[1], first_bytes), __byte_perm(words[0], words[1], second_bytes),
                              __byte_perm(words[2], words[3], first_bytes), __byte_perm(words[2], words[3], second_bytes)};
      ptx::store_matrices(to + (first + 16 * i) * Stage.row_bytes(), columns);
    }
  }
}

}  // namespace samebits::ops::attention
