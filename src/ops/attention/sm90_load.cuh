// The producer of Hopper's attention kernel: one warp that hands out the work, loads Q once an item, and streams K and V.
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
  core::Ring<C.stages(), C.k_tile().bytes()> k;
  core::Ring<C.stages(), C.v_tile().bytes()> v;

  SB_INLINE explicit Rings(u32 shared)
      : work(shared + C.mailbox_offset()),
        q(shared, shared + C.q_barriers()),
        k(shared + C.k_offset(), shared + C.k_barriers()),
        v(shared + C.v_offset(), shared + C.v_barriers()) {}

  [[nodiscard]] SB_INLINE core::Tile<C.q_tile()> q_tile() const { return {q.address()}; }
  [[nodiscard]] SB_INLINE core::Tile<C.k_tile()> k_tile() const { return {k.address()}; }
  [[nodiscard]] SB_INLINE core::Tile<C.v_tile()> v_tile() const { return {v.address()}; }
};

template <Config C>
class Producer {
 public:
  SB_INLINE Producer(const Params& p, u32 shared) : p_(p), rings_(shared), scrub_barrier_(shared + C.scrub_barrier()) {}

  SB_INLINE void run() {
#pragma unroll 1
    for (int round = 0;; ++round) {
      const int item = core::dealt_item(round, ptx::cluster_index(), ptx::cluster_count());
      if (item >= p_.schedule.items) break;
      const Work work = p_.schedule.work(p_.sequences, item, ptx::cluster_size(), ptx::cluster_rank());
      rings_.work.send(work);
      if (!work.tiles.empty()) load(work);
    }
    rings_.work.send({.batch = -1});
    if (ptx::cluster_size() > 1) {
      rings_.k.drain();
      rings_.v.drain();
    }
  }

 private:
  /// Loads in the order of use: each K comes before the V of the tile before it.
  SB_INLINE void load(const Work& work) {
    const Range live = work.sequence.visible_to_any(work.sequence.queries);
    load_k(work, work.tiles.end - 1);
    load_q(work);
#pragma unroll 1
    for (int tile = work.tiles.end - 1; tile >= work.tiles.begin; --tile) {
      if (tile > work.tiles.begin) load_k(work, tile - 1);
      load_v(work, tile, live);
    }
  }

  static SB_INLINE core::Sharers cluster() { return {ptx::cluster_size(), ptx::cluster_rank(), 3}; }

  static SB_INLINE ptx::Coordinates origin(const Work& work, int tile) {
    return {work.batch, tile * key_tile + work.sequence.key_row, work.kv_head, 0};
  }

  /// Has one lane run `issue(barrier)` for the ring's next stage.
  template <class Ring, class Issue>
  static SB_INLINE void fill(Ring& ring, int bytes, Issue issue) {
    ring.wait_until_empty();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(ring.full_barrier(), bytes);
      issue(ring.full_barrier());
    }
    ring.advance();
  }

  SB_INLINE void load_q(const Work& work) {
    fill(rings_.q, C.q_tile().bytes(), [&](u32 barrier) {
      rings_.q_tile().template load<1>(p_.q, {work.batch, work.first_token, work.first_head, 0}, barrier);
    });
  }

  SB_INLINE void load_k(const Work& work, int tile) {
    fill(rings_.k, C.k_tile().bytes(),
         [&](u32 barrier) { rings_.k_tile().template load<1>(p_.k, origin(work, tile), barrier, cluster()); });
  }

  SB_INLINE void load_v(const Work& work, int tile, Range live) {
    if constexpr (C.fp8()) {
      fill(rings_.v, C.v_bytes(), [&](u32 barrier) {
        const u8* from = p_.transposed_v.tile(work.batch, work.kv_head, work.sequence, tile, C.v_bytes());
        if (ptx::cluster_size() == 1) return ptx::bulk_load(rings_.v.address(), from, C.v_bytes(), barrier);
        const int half = ptx::cluster_rank() * C.v_bytes() / 2;
        ptx::bulk_load_multicast(rings_.v.address() + half, from + half, C.v_bytes() / 2, barrier, cluster().ranks);
      });
    } else {
      const Range in_tensor = {-work.sequence.key_row, p_.sequences.kv_rows - work.sequence.key_row};
      if (!live.contains(intersect(keys_of_tile(tile), in_tensor))) return load_scrubbed_v(work, tile, live);
      fill(rings_.v, C.v_bytes(),
           [&](u32 barrier) { rings_.v_tile().template load<1>(p_.v, origin(work, tile), barrier, cluster()); });
    }
  }

  /// A slot that no query sees may hold anything, and its weight of 0 would not remove a NaN. So a tile with such slots
  /// lands on a barrier of the producer's own, and is passed on once they are zeros. A sequence has at most two.
  SB_INLINE void load_scrubbed_v(const Work& work, int tile, Range live) {
    constexpr core::TileShape shape = C.v_tile();
    rings_.v.wait_until_empty();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(scrub_barrier_, C.v_bytes());
      rings_.v_tile().template load_alone<1>(p_.v, origin(work, tile), scrub_barrier_, ptx::cluster_size());
    }
    ptx::mbarrier_wait(scrub_barrier_, scrub_parity_);
    scrub_parity_ ^= 1;

    // The swizzle moves chunks only within their row.
    constexpr int chunks_per_row = shape.panel_row_bytes() / 16;
#pragma unroll 4
    for (int chunk = core::lane_index(); chunk < key_tile * chunks_per_row; chunk += core::warp_threads) {
      if (live.contains(tile * key_tile + chunk / chunks_per_row)) continue;
#pragma unroll
      for (int panel = 0; panel < shape.panels(); ++panel) {
        ptx::fill_16_bytes(rings_.v.address() + panel * shape.panel_bytes() + chunk * 16, 0);
      }
    }
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) ptx::mbarrier_arrive(rings_.v.full_barrier());
    rings_.v.advance();
  }

  const Params& p_;
  Rings<C> rings_;
  u32 scrub_barrier_;
  u32 scrub_parity_ = 0;
};

}  // namespace samebits::ops::attention
