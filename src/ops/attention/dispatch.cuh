// The warp that finds a block's items, announces each, and loads its Q; and the order in which the others load.
#pragma once

#include "ops/attention/queue.cuh"

namespace samebits::ops::attention {

/// The loader of K calls this before each tile. Near an item's end it lets the dispatcher claim the next: soon enough
/// to hide the claim, but not so soon that a slow block sits on work which an idle one could do.
template <auto C>
SB_INLINE void ask_for_work(u32 ask_barrier, Range tiles, int tile) {
  if (C.takes_queue() && tile == lesser(tiles.begin + 2, tiles.end - 1) && ptx::elect_one()) {
    ptx::mbarrier_arrive(ask_barrier);
  }
}

/// Calls `k(tile)` and `v(tile)` in the order in which the consumers need them.
template <auto C, class K, class V>
SB_INLINE void for_each_tile(Range tiles, K k, V v) {
  constexpr int lag = C.overlaps() ? 1 : 0;
  if (tiles.empty()) return;
#pragma unroll 1
  for (int tile = tiles.end - 1; tile >= tiles.begin - lag; --tile) {
    if (tile >= tiles.begin) k(tile);
    if (tile + lag < tiles.end) v(tile + lag);
  }
}

/// `C` and `Rings` are those of either architecture's kernel.
template <auto C, class Rings>
class Dispatcher {
 public:
  SB_INLINE Dispatcher(const Params& p, u32 shared) : p_(p), rings_(shared) {}

  SB_INLINE void run() {
    if (C.takes_queue() && p_.queue.tickets != nullptr) {
      take_from_queue();
    } else {
      deal_from_grid();
    }
    rings_.work.send({.q_batch = -1});
  }

 private:
  SB_INLINE void deal_from_grid() {
#pragma unroll 1
    for (int round = 0;; ++round) {
      const i64 item = core::dealt_item(round, ptx::cluster_index(), ptx::cluster_count());
      if (item >= p_.grid.items) return;
      start(p_.grid.work(p_.sequences, p_.heads, static_cast<int>(item), ptx::cluster_size(), ptx::cluster_rank()));
    }
  }

  SB_INLINE void take_from_queue() {
    const Queue& queue = p_.queue;
    const int entries = p_.sequences.count_with_padding();
    u32 parity = 0;
#pragma unroll 1
    for (i64 ticket = blockIdx.x;; ticket = next_ticket()) {
      const Queue::Sums total = queue.before[entries];
      if (ticket >= total.first_pieces + total.peeled_pieces) return;
      int place = 0;
      int item = 0;
      if (ticket < total.first_pieces) {
        place = find_entry(queue, entries, &Queue::Sums::first_pieces, ticket);
        item = static_cast<int>(ticket - queue.before[place].first_pieces);
      } else {
        item = static_cast<int>(ticket - total.first_pieces);
        place = find_entry(queue, entries, &Queue::Sums::peeled_pieces, item);
        item += queue.entries[place].blocks(p_.heads) - queue.before[place].peeled_pieces;
      }
      const Work work = Entry(queue.entries[place]).work(p_.sequences, p_.heads, item);
      start(work);
      if (work.tiles.empty()) continue;
      ptx::mbarrier_wait(rings_.ask_barrier, parity);
      parity ^= 1;
    }
  }

  [[nodiscard]] SB_INLINE i64 next_ticket() const {
    i64 ticket = 0;
    if (core::lane_index() == 0) ticket = static_cast<i64>(atomicAdd(p_.queue.tickets, 1ULL)) + gridDim.x;
    return __shfl_sync(core::all_lanes, ticket, 0);
  }

  SB_INLINE void start(const Work& work) {
    rings_.work.send(work);
    if (work.tiles.empty()) return;
    const TensorMap& map = work.pack_log2 == p_.heads.exact_log2 ? p_.q : p_.q_padded;
    rings_.q.fill(C.q_tile().bytes(), [&](u32 barrier) {
      rings_.q_tile().template load<1>(map, {work.q_batch, work.first_token, work.heads.begin, 0}, barrier);
    });
  }

  const Params& p_;
  Rings rings_;
};

}  // namespace samebits::ops::attention
