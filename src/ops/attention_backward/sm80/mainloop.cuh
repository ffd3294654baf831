// A block's loop over an item's streamed tiles. A *step* takes one tile of one head, while the next one lands.
#pragma once

#include "ops/attention_backward/sm80/load.cuh"
#include "ops/attention_backward/sm80/products.cuh"

namespace samebits::ops::attention_backward::sm80 {

/// A warp's share of an item. In a split sweep both halves of the block have the same keys, and both compute P.
template <Config C>
struct Role {
  int warp;

  /// Its first row among the block's.
  [[nodiscard]] SB_INLINE int row() const { return warp * core::warp_rows & (C.rows() - 1); }
  [[nodiscard]] SB_INLINE bool sums_x() const { return !C.split() || warp >= core::warpgroup_warps; }
  [[nodiscard]] SB_INLINE bool sums_y() const { return C.split() ? !sums_x() : C.keys_resident(); }
};

/// Waits for all of the block's copies, and until no warp reads what it read before.
SB_INLINE void finish_copies() {
  ptx::cp_async_wait_all();
  __syncthreads();
}

/// Sums the gradients that the warp's role names. The item has at least one tile, and shared memory is free.
template <Config C>
SB_INLINE void sum_gradients(const Params& p, const Item& item, Role<C> role, float* grad_x, float* grad_y) {
  const u32 shared = ptx::shared_base();
  const Tile<C.resident_x()> x_rows = {shared + C.shared().resident_x};
  const Tile<C.resident_y()> y_rows = {shared + C.shared().resident_y};
  const auto copy_residents = [&](bool held) {
    if (C.holds_x() == held) copy_resident(x_rows, p.resident_x, item);
    if (C.holds_y() == held) copy_resident(y_rows, p.resident_y, item);
  };

  copy_residents(true);
  const int warp_row = item.first_row + role.row();
  const Range own_tiles = uniform(tiles_seen_by<C>(item.sequence, {warp_row, warp_row + core::warp_rows}));
  Softmax<C> softmax(p, item, warp_row);
  if constexpr (C.holds_x()) finish_copies();
  Resident<C.resident_x(), C.holds_x()> x(x_rows, role.row());
  Resident<C.resident_y(), C.holds_y()> y(y_rows, role.row());
  if constexpr (C.holds_x()) __syncthreads();
  copy_residents(false);

  const auto step = [&](const Stages<C>& streamed, int tile) {
    typename Softmax<C>::Sums scores = {};
    typename Softmax<C>::Rounded factors;
    x.multiply(scores, streamed.x.tile());
    softmax.lse.follow(streamed.x);
    softmax.forward(scores, tile, factors);
    if (role.sums_y()) add_to_gradient(grad_y, factors, streamed.y.tile());
    if (!role.sums_x()) return;

    typename Softmax<C>::Sums grad_weights = {};
    y.multiply(grad_weights, streamed.y.tile());
    softmax.delta.follow(streamed.y);
    softmax.backward(scores, grad_weights, factors);
    add_to_gradient(grad_x, factors, streamed.x.tile());
  };

  static_assert(C.stages == 2);
  Cursor<C> next(uniform(item.tiles));
  Stages<C>(shared, 0).copy(p, item, role.warp, next.tile(), next.head());
#pragma unroll 1
  for (int stage = 0; !next.done(); stage ^= 1) {
    const int tile = next.tile();
    next.advance(streamed_heads<C>(p));
    finish_copies();
    if (!next.done()) Stages<C>(shared, stage ^ 1).copy(p, item, role.warp, next.tile(), next.head());
    if (own_tiles.contains(tile)) step(Stages<C>(shared, stage), tile);
  }
}

}  // namespace samebits::ops::attention_backward::sm80
