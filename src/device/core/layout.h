// Shapes of things in shared memory, for kernels and for the host code that describes their tensors.
#pragma once

#include "common/allocator.h"
#include "common/base.h"

namespace samebits::core {

inline constexpr int warp_threads = 32;
inline constexpr int warpgroup_warps = 4;
inline constexpr int warpgroup_threads = warpgroup_warps * warp_threads;

/// Rows of a product that one warp, and one warpgroup, holds.
inline constexpr int warp_rows = 16;
inline constexpr int warpgroup_rows = warpgroup_warps * warp_rows;

/// The bytes of K that one MMA instruction, a *step*, consumes from each row.
inline constexpr int mma_step_bytes = 32;

/// A matrix stored as TMA and wgmma want it. Its columns are cut into equal *panels*, one swizzle atom (at most 128
/// bytes) wide, which lie one after another. The 16-byte chunks of each 8 rows are swizzled against bank conflicts.
struct TileShape {
  DType dtype;
  int rows;
  int columns;

  SB_CONSTEVAL int row_bytes() const { return columns * size_of(dtype); }
  SB_CONSTEVAL int bytes() const { return rows * row_bytes(); }
  SB_CONSTEVAL int panel_row_bytes() const { return lesser(row_bytes() & -row_bytes(), 128); }
  SB_CONSTEVAL int panel_columns() const { return panel_row_bytes() / size_of(dtype); }
  SB_CONSTEVAL int panel_bytes() const { return rows * panel_row_bytes(); }
  SB_CONSTEVAL int panels() const { return row_bytes() / panel_row_bytes(); }
};

/// Where `byte` of `row` lies, from the start of a tile that is aligned to 1024.
template <TileShape Shape>
constexpr u32 offset_in(u32 row, u32 byte) {
  constexpr u32 width = Shape.panel_row_bytes();
  const u32 swizzle = row * width / 128 % (width / 16) * 16;
  return byte / width * Shape.panel_bytes() + row * width + (byte % width ^ swizzle);
}

/// Bytes that the barriers of a ring take.
constexpr int ring_barrier_bytes(int stages) { return 2 * 8 * stages; }

inline constexpr int mailbox_slots = 4;

/// Bytes that a mailbox takes, with its barriers.
constexpr int mailbox_bytes(int message_bytes, int slots = mailbox_slots) {
  return slots * message_bytes + ring_barrier_bytes(slots);
}

/// The shared memory that a block may have, for kernels whose layout doesn't grow to fill the architecture's own.
inline constexpr int default_shared_kib = 227;

/// Fails to compile, with both numbers in the message, if a layout is over the budget.
template <int Bytes, int Budget = 1024 * default_shared_kib>
constexpr bool fits_shared_memory() {
  static_assert(Bytes <= Budget, "the shared-memory layout is over the architecture's budget");
  return true;
}

}  // namespace samebits::core
