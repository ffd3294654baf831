// The persistent tile scheduler. Dense tiles in fixed shares are plain arithmetic, which every warp does for itself.
// The load warp finds any others, once it has issued the last one's loads, and sends them through a mailbox.
#pragma once

#include "device/core/mailbox.cuh"
#include "ops/gemm/common/groups.cuh"
#include "ops/gemm/sm90/layout.h"

namespace samebits::ops::gemm::sm90 {

/// A mix of cluster shapes is two launches. The second, of fallback clusters, starts only once every block of the first
/// has passed this point, so it has nothing to wait for.
SB_INLINE void wait_for_inputs(const Params& p) {
  if (!p.schedule.is_fallback(ptx::cluster_size())) ptx::pdl_wait();
}

/// Dynamic scheduling: a cluster's first block draws each item's index, a *ticket*, from an atomic counter for all.
class Tickets {
 public:
  SB_INLINE explicit Tickets(u32 memory) : ring_(memory, memory + 4 * ticket_slots) {}

  SB_INLINE void init() const { ring_.init(1); }

  SB_INLINE int take(u32* counter) {
    if (ptx::cluster_size() == 1) return draw(counter);
    if (ptx::elect_one()) ptx::mbarrier_arrive_expect_tx(ring_.full_barrier(), 4);
    if (ptx::cluster_rank() == 0) {
      ring_.wait_until_empty();
      const int ticket = draw(counter);
      const int rank = core::lane_index();
      if (rank < ptx::cluster_size()) ptx::dsmem_store_word(ring_.address(), ticket, ring_.full_barrier(), rank);
    }
    ring_.wait_until_full();
    const int ticket = static_cast<int>(__shfl_sync(core::all_lanes, ptx::load_u32(ring_.address()), 0));
    ring_.release_and_advance();
    return ticket;
  }

  SB_INLINE void drain() {
    if (ptx::cluster_size() > 1) ring_.drain();
  }

 private:
  static SB_INLINE int draw(u32* counter) {
    return static_cast<int>(__shfl_sync(core::all_lanes, core::lane_index() == 0 ? atomicAdd(counter, 1) : 0, 0));
  }

  core::Ring<ticket_slots, 4> ring_;
};

template <Config C>
struct TileScheduler {
  using Mailbox = core::Mailbox<Tile>;

  static SB_INLINE void init(u32 shared) {
    if constexpr (C.queued) {
      Mailbox(shared + layout_of(C).mailbox).init(C.consumer_warps() + C.scale_warps());
      Tickets(shared + layout_of(C).tickets).init();
    }
  }

  /// Has the load warp run `visit(tile)` on each of the block's tiles. Where it can, that starts before
  /// `wait_for_inputs`: a short call feels every step that comes after.
  template <class Visit>
  static SB_INLINE void lead(const Params& p, u32 shared, Visit visit) {
    Mailbox mailbox(shared + layout_of(C).mailbox);
    walk(p, shared, [&](const Tile& tile) {
      if constexpr (C.queued) mailbox.send(tile);
      visit(tile);
    });
    if constexpr (C.queued) mailbox.send({.k_blocks = -1});
  }

  /// The same for any other warp.
  template <class Visit>
  static SB_INLINE void follow(const Params& p, u32 shared, Visit visit) {
    if constexpr (C.queued) {
      for (Mailbox mailbox(shared + layout_of(C).mailbox);; mailbox.release()) {
        const Tile& tile = mailbox.receive();
        if (core::uniform(tile.k_blocks) < 0) return;
        visit(tile);
      }
    } else {
      walk(p, shared, visit);
    }
  }

 private:
  template <class Visit>
  static SB_INLINE void walk(const Params& p, u32 shared, Visit visit) {
    const Schedule& schedule = p.schedule;
    const ClusterSet& cluster_set = schedule.cluster_set(ptx::cluster_size());
    if (C.queued && p.settled == 0) wait_for_inputs(p);
    const auto finder = item_finder<C.grouped>(p, C.block_m);
    Tickets tickets(shared + layout_of(C).tickets);
    int index = 0;
#pragma unroll 1
    for (int iteration = 0;; ++iteration) {
      if (!C.queued || p.queue == nullptr) {
        index = cluster_set.fixed_item(ptx::cluster_index(), iteration);
      } else if (cluster_set.part(iteration) == 0) {
        index = tickets.take(p.queue);
      }
      Item item;
      if (index >= schedule.items || !finder.find(index, item)) break;
      Tile tile = schedule.tile(item, cluster_set.place(ptx::cluster_rank(), iteration), {C.block_m, C.out_columns()},
                                p.k_blocks);
      if (C.grouped && item.matrix < 0) {
        tile.matrix = tile.k_blocks = 0;
        tile.zero_fill = 1;
      }
      if constexpr (C.groups_cut_k()) {
        const RangeOfK range = RangeOfK::of_group(p, item.matrix);
        tile.k_blocks = ceil_div(range.end - range.begin, C.block_k());
        tile.zero_fill = tile.k_blocks * C.block_k() - (range.end - range.begin);
      }
      visit(tile);
    }
    if constexpr (C.queued) tickets.drain();
  }
};

}  // namespace samebits::ops::gemm::sm90
