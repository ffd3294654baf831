// Writes a warp's 16 rows of FP32 accumulators (*sums*) to global memory, rounded to the output's type.
#pragma once

#include "device/core/layout.h"
#include "device/core/roles.cuh"
#include "device/ptx/convert.cuh"
#include "device/ptx/shared.cuh"
#include "device/ptx/tma.cuh"

namespace samebits::core {

/// Entry `i` of a BF16, FP16 or FP32 vector.
SB_INLINE float read_float(const Vector& vector, i64 i) {
  if (vector.dtype == DType::f32) return static_cast<const float*>(vector.data)[i * vector.stride];
  const u16 bits = static_cast<const u16*>(vector.data)[i * vector.stride];
  return vector.dtype == DType::bf16 ? ptx::widen<DType::bf16>(bits) : ptx::widen<DType::f16>(bits);
}

/// Packs two values into the low byte, in E2M1.
SB_INLINE u32 pack_fp4_pair(float low, float high) {
  return ptx::pack_e2m1([&](int i) { return i == 0 ? low : i == 1 ? high : 0.0F; });
}

/// Writes one panel's sums to shared memory.
template <TileShape Panel>
SB_INLINE void stage_panel(u32 address, const float* sums) {
  constexpr DType type = Panel.dtype;
  const u32 lane = lane_index();
  if constexpr (is_16_bit(type)) {
#pragma unroll
    for (int column = 0; column < Panel.columns; column += 16, sums += 8) {
      const u32 words[4] = {ptx::pack_pair<type>(sums[0], sums[1]), ptx::pack_pair<type>(sums[2], sums[3]),
                            ptx::pack_pair<type>(sums[4], sums[5]), ptx::pack_pair<type>(sums[6], sums[7])};
      ptx::stmatrix(address + offset_in<Panel>(lane % 16, 2 * column + lane / 16 * 16), words);
    }
  } else {
#pragma unroll
    for (int pair = 0; pair < Panel.columns * values_in(type) / 4; ++pair, sums += 2) {
      constexpr int pair_bytes = 2 * size_of(type) / values_in(type);
      const u32 to = address + offset_in<Panel>(lane / 4 + pair % 2 * 8, (pair / 2 * 4 + lane % 4) * pair_bytes);
      if constexpr (type == DType::f32) {
        ptx::store_f32x2(to, sums[0], sums[1]);
      } else if constexpr (type == DType::e2m1x2) {
        ptx::store_u8(to, pack_fp4_pair(sums[0], sums[1]));
      } else {
        ptx::store_u16(to, ptx::pack_pair<type>(sums[0], sums[1]));
      }
    }
  }
}

/// Waits until the warp's staging memory is free again. A block must not exit before that.
template <int PendingPanels = 0>
SB_INLINE void wait_for_staging() {
  if (ptx::elect_one()) ptx::tma_store_wait_read<PendingPanels>();
  __syncwarp();
}

/// Passes a panel at a time through the warp's own staging memory, so no warp waits for another. `send(buffer, column)`
/// takes each from there.
template <TileShape Rows, int StagingBytes, class Send>
SB_INLINE void store_panels(const float (&sums)[Rows.columns * values_in(Rows.dtype) / 2], u32 staging, Send send) {
  static_assert(Rows.rows == warp_rows);
  constexpr TileShape panel_shape = {Rows.dtype, warp_rows, Rows.panel_columns()};
  constexpr int buffers = StagingBytes / Rows.panel_bytes();
#pragma unroll
  for (int panel = 0; panel < Rows.panels(); ++panel) {
    if (panel == 0) wait_for_staging();
    if (panel >= buffers) wait_for_staging<buffers - 1>();
    const u32 buffer = staging + panel % buffers * Rows.panel_bytes();
    stage_panel<panel_shape>(buffer, sums + panel * panel_shape.columns * values_in(Rows.dtype) / 2);
    ptx::fence_async_proxy();
    __syncwarp();
    send(buffer, panel * panel_shape.columns);
  }
}

/// The map's box is one panel, and the TMA unit drops whatever lies outside the tensor.
SB_INLINE void send_by_tma(u32 buffer, const TensorMap& map, ptx::Coordinates origin, int column) {
  origin.axis[3] += column;
  if (ptx::elect_one()) {
    ptx::tma_store(map, origin, buffer);
    ptx::tma_store_commit();
  }
}

/// For rows that end inside the tensor: copies at most `bytes` of a panel's first `rows`. All is aligned to 16 bytes.
template <TileShape Rows>
SB_INLINE void send_rows(u32 buffer, u8* to, i64 row_bytes, int rows, i64 bytes) {
  constexpr int chunks = Rows.panel_row_bytes() / 16;
  const int byte = lane_index() % chunks * 16;
#pragma unroll 1
  for (int row = lane_index() / chunks; row < rows && byte < bytes; row += warp_threads / chunks) {
    u32 words[4];
    ptx::load_u32x4(buffer + offset_in<Rows>(row, byte), words);
    *reinterpret_cast<uint4*>(to + row * row_bytes + byte) = {words[0], words[1], words[2], words[3]};
  }
}

template <TileShape Rows, int StagingBytes>
SB_INLINE void store_by_tma(const float (&sums)[Rows.columns / 2], u32 staging, const TensorMap& map,
                            ptx::Coordinates origin) {
  store_panels<Rows, StagingBytes>(sums, staging,
                                   [&](u32 buffer, int column) { send_by_tma(buffer, map, origin, column); });
}

template <DType Type>
SB_INLINE void store_element(void* out, i64 index, float value) {
  if constexpr (Type == DType::f32) {
    static_cast<float*>(out)[index] = value;
  } else if constexpr (is_16_bit(Type)) {
    static_cast<u16*>(out)[index] = static_cast<u16>(ptx::pack_pair<Type>(value, 0));
  } else {
    static_cast<u8*>(out)[index] = static_cast<u8>(ptx::pack_pair<Type>(value, 0));
  }
}

/// For an output that the TMA unit can't address: stores the first `columns` of this thread's upper (`half` = 0) or
/// lower row, an element at a time, starting `offset` elements into `out`.
template <DType Type, int Count>
SB_INLINE void store_row(const float (&sums)[Count], int half, void* out, i64 offset, int columns) {
  const int first = lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const int column = i / 2 * 8 + i % 2;
    const float value = sums[i / 2 * 4 + half * 2 + i % 2];
    if (column >= columns - first) continue;
    if constexpr (Type != DType::e2m1x2) {
      store_element<Type>(out, offset + first + column, value);
    } else if (i % 2 == 1) {
      static_cast<u8*>(out)[offset + (first + column) / 2] = pack_fp4_pair(sums[i / 2 * 4 + half * 2], value);
    }
  }
}

}  // namespace samebits::core
