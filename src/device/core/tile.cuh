// Tiles in shared memory. Their TMA loads and wgmma descriptors follow from their shape.
#pragma once

#include "device/core/layout.h"
#include "device/core/roles.cuh"
#include "device/ptx/shared.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"

namespace samebits::core {

/// The blocks of a cluster that need the same tile. Each loads one slice of its rows, and multicasts it to all.
struct Sharers {
  int count = 1;
  int index = 0;  // this block's place among them
  u16 ranks = 0;  // a bit for each one's rank in the cluster
};

template <TileShape Shape>
struct SharedTile {
  u32 address;

  /// Starts the load of this block's slice, which is the tensor map's box. The tile's rows run along `RowAxis`. A
  /// `ptx::l2_policy` holds for a tile that is not shared.
  template <int RowAxis, class... Policy>
  SB_INLINE void load(const TensorMap& map, ptx::Coordinates origin, u32 barrier, Sharers sharers = {},
                      Policy... policy) const {
    const int first_row = sharers.index * slice_rows(sharers.count);
    if (sharers.count > 1) {
      for_each_panel<RowAxis>(origin, first_row, [&](u32 to, ptx::Coordinates at) {
        ptx::tma_load_multicast(to, map, at, barrier, sharers.ranks);
      });
    } else {
      for_each_panel<RowAxis>(origin, 0,
                              [&](u32 to, ptx::Coordinates at) { ptx::tma_load(to, map, at, barrier, policy...); });
    }
  }

  /// Brings a tile that is one box tall into L2, under a `ptx::l2_policy`.
  static SB_INLINE void prefetch(const TensorMap& map, ptx::Coordinates origin, u64 policy) {
    SharedTile{}.for_each_panel<0>(origin, 0,
                                   [&](u32 /*to*/, ptx::Coordinates at) { ptx::tma_prefetch(map, at, policy); });
  }

  /// Starts the load of all `slices`, for this block alone.
  template <int RowAxis>
  SB_INLINE void load_alone(const TensorMap& map, ptx::Coordinates origin, u32 barrier, int slices) const {
#pragma unroll 1
    for (int row = 0; row < Shape.rows; row += slice_rows(slices)) {
      for_each_panel<RowAxis>(origin, row, [&](u32 to, ptx::Coordinates at) { ptx::tma_load(to, map, at, barrier); });
    }
  }

  /// Starts the load of one box to the tile's first rows, under a `ptx::l2_policy`.
  SB_INLINE void load_box(const TensorMap& map, ptx::Coordinates origin, u32 barrier, u64 policy) const {
    for_each_panel<0>(origin, 0, [&](u32 to, ptx::Coordinates at) { ptx::tma_load(to, map, at, barrier, policy); });
  }

  /// The rows from `row` on, a multiple of 8, as a tile that serves as an operand.
  [[nodiscard]] SB_INLINE SharedTile from_row(int row) const { return {address + row * Shape.panel_row_bytes()}; }

  /// The operand for MMA step `step`, where the tile's rows run along K.
  [[nodiscard]] SB_INLINE ptx::Descriptor k_major(int step) const {
    return descriptor(offset_in<Shape>(0, step * mma_step_bytes), 16);
  }

  /// The same for a transposed tile, whose columns run along K. Only 16-bit types allow it.
  [[nodiscard]] SB_INLINE ptx::Descriptor mn_major(int step) const {
    return descriptor(offset_in<Shape>(step * mma_step_bytes / size_of(Shape.dtype), 0), Shape.panel_bytes());
  }

 private:
  /// There are 1, 2 or 4 slices.
  static SB_INLINE int slice_rows(int slices) { return Shape.rows >> slices / 2; }

  template <int RowAxis, class Issue>
  SB_INLINE void for_each_panel(ptx::Coordinates origin, int first_row, Issue issue) const {
    origin.axis[RowAxis] += first_row;
#pragma unroll
    for (int panel = 0; panel < Shape.panels(); ++panel, origin.axis[3] += Shape.panel_columns()) {
      issue(address + panel * Shape.panel_bytes() + first_row * Shape.panel_row_bytes(), origin);
    }
  }

  /// In units of 16 bytes: the start in bits 0-13, the distance between panels in 16-29, and between groups of 8 rows
  /// in 32-45. Bits 62-63 name the swizzle.
  [[nodiscard]] SB_INLINE ptx::Descriptor descriptor(u32 offset, u32 panel_distance) const {
    constexpr u32 width = Shape.panel_row_bytes();
    static_assert(width == 128 || width == 64);
    constexpr u32 swizzle = width == 128 ? 1 : 2;
    return {(address / 16 & 0x3fff) + (offset / 16 | panel_distance / 16 << 16), 8 * width / 16 | swizzle << 30};
  }
};

}  // namespace samebits::core
