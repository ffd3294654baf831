// The host's half of device/core/tile.cuh and store.cuh: tensor maps whose boxes fit those tiles.
#pragma once

#include <utility>

#include "common/base.h"
#include "device/core/layout.h"
#include "runtime/plan.h"

namespace samebits::ops {

/// The same elements with the last two axes swapped.
inline View4 transposed(View4 view) {
  std::swap(view.shape[2], view.shape[3]);
  std::swap(view.stride[2], view.stride[3]);
  return view;
}

/// A store also needs each row to end on a multiple of 16 bytes, or it would reach into the gap behind the row.
inline bool tma_can_store(const View4& view) {
  return runtime::tma_can_address(view) && view.shape[3] * size_of(view.dtype) % 16 == 0;
}

/// The map for tiles whose rows run along axis 2, and which `sharers` blocks load a slice each.
inline TensorMap matrix_map(const runtime::Plan& plan, const View4& view, core::TileShape tile, int sharers = 1) {
  return plan.tensor_map(view, {1, 1, tile.rows / sharers, tile.panel_columns()});
}

/// The map for tiles of `[B, S, H, D]` whose rows run over tokens and, within a token, over `heads` heads. A box is
/// one of a tile's `slices`.
inline TensorMap token_map(const runtime::Plan& plan, const View4& view, core::TileShape tile, int heads,
                           int slices = 1) {
  // A head's row comes a panel at a time, but DRAM is faster when it is asked for all of it at once.
  const bool long_rows = view.shape[3] * size_of(view.dtype) % 256 == 0;
  return plan.tensor_map(view, {1, tile.rows / heads / slices, heads, tile.panel_columns()}, long_rows ? 256 : 128);
}

}  // namespace samebits::ops
