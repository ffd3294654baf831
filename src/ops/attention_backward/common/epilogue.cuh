// Writes gradients straight from registers, since the tiles leave no shared memory to stage them in.
#pragma once

#include "device/core/store.cuh"
#include "device/ptx/narrow.cuh"
#include "ops/attention_backward/common/softmax.cuh"

namespace samebits::ops::attention_backward {

/// Neighbouring lanes trade a pair of elements, so that each store fills whole sectors of 32 bytes.
template <DType Type, int Count>
SB_INLINE void store_aligned_row(const float (&sums)[Count], int half, u16* row, int columns) {
  const bool odd = core::lane_index() % 2 == 1;
  const int first = (odd ? 8 : 0) + core::lane_index() % 4 / 2 * 4;
#pragma unroll
  for (int column = 0; column < 2 * Count; column += 16) {
    const float* own = sums + column / 2 + 2 * half;
    const u32 left = ptx::pack_pair<Type>(own[0], own[1]);
    const u32 right = ptx::pack_pair<Type>(own[4], own[5]);
    const u32 traded = __shfl_xor_sync(core::all_lanes, odd ? left : right, 1);
    if (column < columns - first)
      *reinterpret_cast<uint2*>(row + first + column) = {odd ? traded : left, odd ? right : traded};
  }
}

/// A row that is not live may have summed anything, NaN included.
template <DType Type, int Count>
SB_INLINE void write_gradient(float (&sums)[Count], float scale, const Destination& to, const Item& item,
                              int warp_row) {
  const int rows[2] = {own_row(warp_row, 0), own_row(warp_row, 1)};
  const bool live[2] = {is_live(item.sequence, rows[0]), is_live(item.sequence, rows[1])};
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] = live[half_of(i)] ? __fmaf_rn(sums[i], scale, 0) : 0;  // −0 + 0 is +0
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u16* row = static_cast<u16*>(to.view.data) + offset_of(to.view, item.batch, rows[half], item.head);
    const int columns = rows[half] < item.sequence.rows.end ? ptx::narrow(to.view.shape[3]) : 0;
    to.aligned ? store_aligned_row<Type>(sums, half, row, columns) : core::store_row<Type>(sums, half, row, 0, columns);
  }
}

}  // namespace samebits::ops::attention_backward
