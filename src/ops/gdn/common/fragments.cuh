// A warp's 16 rows by some of a chunk's tokens, as the sums of one product and an operand of the next. wgmma and
// mma.sync lay them out alike.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/convert.cuh"
#include "device/ptx/shared.cuh"
#include "ops/gdn/common/config.h"

namespace samebits::ops::gdn {

/// The row and the column of sum `i`, in the `block`-th 16 rows.
SB_INLINE int row_of(int block, int i) { return block * core::warp_rows + core::lane_index() / 4 + i / 2 % 2 * 8; }
SB_INLINE int column_of(int i) { return i / 4 * 8 + core::lane_index() % 4 * 2 + i % 2; }

/// The lane's offset for moving a step of the warp's sums to or from a tile.
SB_INLINE u32 part_of(int warp, int step) {
  const int lane = core::lane_index();
  return core::offset_in<square>(warp * core::warp_rows + lane % 16, step % 4 * 32 + lane / 16 * 16) +
         step / 4 * square.bytes();
}

/// The same for a `square` that holds them transposed.
SB_INLINE u32 transposed_part(int warp, int step) {
  const int lane = core::lane_index();
  return core::offset_in<square>(lane / 16 * 8 + lane % 8, 32 * warp + lane / 8 % 2 * 16) +
         16 * step * square.row_bytes();
}

/// One number for each token, in shared memory, in the order that lets a thread read its columns' four at a time.
struct Factors {
  u32 address;

  [[nodiscard]] SB_INLINE u32 of(int token) const {
    return address + 4 * ((token & 0b110001) | (token & 0b110) << 1 | (token & 0b1000) >> 2);
  }
};

/// A thread's columns of `Factors`, indexed like its sums.
template <int Steps = chunk_steps>
class ColumnFactors {
 public:
  ColumnFactors() = default;
  SB_INLINE explicit ColumnFactors(Factors factors, int first_step = 0) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      ptx::load_f32x4(factors.address + 64 * (first_step + step) + core::lane_index() % 4 * 16, values_ + 4 * step);
    }
  }

  SB_INLINE float operator[](int i) const { return values_[i / 4 * 2 + i % 2]; }

 private:
  float values_[4 * Steps];
};

/// 16-bit elements in the order of the sums: word w of a step holds sums 8 · step + 2w and the next.
template <DType Type, int Steps = chunk_steps>
struct Fragments {
  u32 words[Steps][4];

  /// Rounds `value(0)` and so on.
  template <class Value>
  static SB_INLINE Fragments of(Value value) {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 8 * Steps; i += 2)
      fragments.words[i / 8][i / 2 % 4] = ptx::pack_pair<Type>(value(i), value(i + 1));
    return fragments;
  }

  SB_INLINE float operator[](int i) const {
    const u32 word = words[i / 8][i / 2 % 4];
    return Type == DType::bf16 && i % 2 == 1 ? float_of(word & 0xFFFF0000) : ptx::widen<Type>(word >> i % 2 * 16);
  }
};

}  // namespace samebits::ops::gdn
