// Transposes an FP8 V once a call, a block for each key tile. Keys that no query sees become zeros.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/attention/sm90/config.h"

namespace samebits::ops::attention::sm90 {

/// Eight columns of one key's row, zero past its end.
SB_INLINE uint2 read_columns(const TransposeParams& p, const u8* row, int column) {
  if (p.aligned && column + 8 <= p.v.shape[3]) return *reinterpret_cast<const uint2*>(row + column);
  u64 bytes = 0;
#pragma unroll 1
  for (int i = 0; i < 8 && column + i < p.v.shape[3]; ++i) bytes |= u64{row[(column + i) * p.v.stride[3]]} << 8 * i;
  return {static_cast<u32>(bytes), static_cast<u32>(bytes >> 32)};
}

/// Byte `index` of each of four words.
SB_INLINE u32 gather_byte(u32 a, u32 b, u32 c, u32 d, int index) {
  const u32 half = index < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, half), __byte_perm(c, d, half), index % 2 == 0 ? 0x5410 : 0x7632);
}

/// Of each 16 scores, a thread holds those of keys 2c, 2c + 1, 2c + 8 and 2c + 9, but an FP8 operand wants its places
/// 4c to 4c + 3. Storing the keys in that order saves the main loop a shuffle. It changes no bit, since the order
/// within a tensor core's 32 products doesn't matter.
template <TransposeConfig C>
__global__ void __launch_bounds__(C.threads()) transpose_v(const __grid_constant__ TransposeParams p) {
  constexpr core::TileShape shape = {DType::e4m3, C.v_dim, key_tile};
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  // Neighbouring blocks take neighbouring heads, which are neighbours in memory.
  const int block = static_cast<int>(blockIdx.x);
  const int kv_head = block % p.out.kv_heads;
  const int batch = block / p.out.kv_heads / p.out.tiles_per_head;
  const Sequence sequence = p.sequences[batch];
  const int tile = block / p.out.kv_heads % p.out.tiles_per_head + sequence.keys.begin / key_tile;
  const Range live = sequence.visible_to_any(sequence.queries);
  if (!tiles_of_keys(live).contains(tile)) return;

  const int first_key = static_cast<int>(threadIdx.x % 8 * 16);
  const int column = static_cast<int>(threadIdx.x / 8 * 8);
  const u8* head = static_cast<const u8*>(p.v.data) + batch * p.v.stride[0] + kv_head * p.v.stride[2];
  uint2 keys[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int position = tile * key_tile + first_key + i;
    keys[i] = {0, 0};
    if (live.contains(position))
      keys[i] = read_columns(p, head + (position + sequence.key_row) * p.v.stride[1], column);
  }

  u8* out = p.out.tile(batch, kv_head, sequence, tile, shape.bytes());
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto word = [&](int key) { return i < 4 ? keys[key].x : keys[key].y; };
    const auto place = [&](int c) {
      return gather_byte(word(2 * c), word(2 * c + 1), word(2 * c + 8), word(2 * c + 9), i % 4);
    };
    *reinterpret_cast<uint4*>(out + core::offset_in<shape>(column + i, first_key)) = {place(0), place(1), place(2),
                                                                                      place(3)};
  }
}

}  // namespace samebits::ops::attention::sm90
