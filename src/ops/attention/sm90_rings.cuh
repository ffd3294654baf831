// What the warps of Hopper's attention kernel pass each other: work, Q, the stages of K and V, and turns.
#pragma once

#include "device/core/mailbox.cuh"
#include "device/core/ring.cuh"
#include "device/core/tile.cuh"
#include "ops/attention/config.h"

namespace samebits::ops::attention {

template <Config C>
struct Rings {
  core::Mailbox<Work> work;
  core::Ring<1, C.q_tile().bytes(), false> q;
  core::Ring<C.k_stages(), C.k_stage().bytes(), !C.gather> k;
  core::Ring<C.v_stages(), C.v_stage().bytes(), !C.gather> v;

  SB_INLINE explicit Rings(u32 shared)
      : work(shared + C.mailbox_offset()),
        q(shared, shared + C.q_barriers()),
        k(shared + C.k_offset(), shared + C.k_barriers()),
        v(shared + C.v_offset(), shared + C.v_barriers()) {}

  /// A gathered stage is full after an arrival for each converted slab, or for each lane's copies to the others.
  SB_INLINE void init() const {
    const auto arrivals = [](bool converted) { return !C.gather ? 1 : converted ? C.slabs : key_tile; };
    work.init(C.consumer_warps + C.loader_warps());
    q.init(C.consumer_warps);
    k.init(C.consumer_warps, arrivals(C.converts_k()));
    v.init(C.consumer_warps, arrivals(C.converts_v()));
  }

  [[nodiscard]] SB_INLINE core::Tile<C.q_tile()> q_tile() const { return {q.address()}; }
  [[nodiscard]] SB_INLINE core::Tile<C.k_stage()> k_stage() const { return {k.address()}; }
  [[nodiscard]] SB_INLINE core::Tile<C.v_stage()> v_stage() const { return {v.address()}; }

  // A warp that copies straight into a stage has moved on by the time the bytes land, so their reader does the fencing.

  SB_INLINE void wait_for_k() const {
    k.wait_until_full();
    if constexpr (C.gather && (!C.converts_k() || (C.variant & 16)) && !(C.variant & 8)) ptx::fence_async_proxy();
  }

  SB_INLINE void wait_for_v() const {
    v.wait_until_full();
    if constexpr (C.gather && (!C.converts_v() || (C.variant & 16)) && !(C.variant & 8)) ptx::fence_async_proxy();
  }

  /// Issues the products of a warpgroup's queries with the K stage, which is `part` of its tile.
  SB_INLINE void multiply_keys(float (&scores)[key_tile / 2], int warpgroup, int part) const {
    constexpr int stage_steps = C.k_stage().row_bytes() / core::mma_step_bytes;
    constexpr int steps = C.qk_dim * size_of(C.q) / core::mma_step_bytes;
    const auto queries = q_tile().from_row(warpgroup * core::warpgroup_rows);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = part * stage_steps; step < lesser((part + 1) * stage_steps, steps); ++step) {
      ptx::wgmma<C.q, C.k_stage().dtype>(scores, queries.along_rows(step), k_stage().along_rows(step % stage_steps),
                                         step > 0);
    }
    ptx::wgmma_commit();
  }

  /// Issues the product of a tile's weights with the V stage.
  template <int Count, int Steps>
  SB_INLINE void multiply_values(float (&sums)[Count], const u32 (&weights)[Steps][4], bool accumulate) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      ptx::wgmma<C.p(), C.v_stage().dtype, !C.fp8()>(
          sums, weights[step], C.fp8() ? v_stage().along_rows(step) : v_stage().down_columns(step),
          accumulate || step > 0);
    }
    ptx::wgmma_commit();
  }
};

/// Calls `k(tile, part)` and `v(tile, part)` for an item's stages, in the order in which the consumers need them.
template <Config C, class K, class V>
SB_INLINE void for_each_stage(Range tiles, K k, V v) {
  constexpr int lag = C.overlaps() ? 1 : 0;
  if (tiles.empty()) return;
#pragma unroll 1
  for (int tile = tiles.end - 1; tile >= tiles.begin - lag; --tile) {
#pragma unroll 1
    for (int part = 0; part < C.k_parts() && tile >= tiles.begin; ++part) k(tile, part);
#pragma unroll 1
    for (int part = 0; part < C.v_parts() && tile + lag < tiles.end; ++part) v(tile + lag, part);
  }
}

/// The two consumer warpgroups take one turn each for every tile, so that one has the tensor cores while the other has
/// the exponential unit. Warpgroup w waits at named barrier 1 + w.
class Turns {
 public:
  SB_INLINE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  SB_INLINE void take() const { ptx::barrier_sync(1 + warpgroup_, threads); }
  SB_INLINE void pass() const { ptx::barrier_arrive(2 - warpgroup_, threads); }
  SB_INLINE void end() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int threads = consumers * core::warpgroup_threads;
  int warpgroup_;
};

}  // namespace samebits::ops::attention
