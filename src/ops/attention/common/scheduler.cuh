// The persistent scheduler: one warp finds a block's items, announces each in a mailbox, and loads its Q.
#pragma once

#include "ops/attention/common/queue_reader.cuh"

namespace samebits::ops::attention {

/// The loader of K calls this before each tile. Near an item's end it lets the scheduler warp claim the next: soon
/// enough to hide the claim, but not so soon that a slow block sits on work which an idle one could do.
template <auto C>
SB_INLINE void allow_next_claim(u32 claim_barrier, Range tiles, int tile) {
  if (C.takes_queue() && tile == lesser(tiles.begin + 2, tiles.end - 1) && ptx::elect_one()) {
    ptx::mbarrier_arrive(claim_barrier);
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
class Scheduler {
 public:
  SB_INLINE Scheduler(const Params& p, u32 shared) : p_(p), rings_(shared) {}

  /// Under PDL it may guess its first item while the previous kernel drains, for `prefetch_guess`. The lengths may
  /// still change then, so it reads them again, and keeps the guess only if they are the same.
  SB_INLINE void run() {
    bool early = guesses && p_.prefetch_tiles > 0;
    if (!early) ptx::pdl_wait_and_launch_dependents();
    bool guess_may_hold = false;
    Sequence guessed_from;
    u32 parity = 0;
    int round = 0;
#pragma unroll 1
    for (i64 ticket = ptx::cluster_index();;) {
      const int index = index_to_read(ticket, early);
      const Sequence sequence = index < 0 ? Sequence{} : p_.sequences[index];
      if (!guess_may_hold || !post_guess_if_it_holds(sequence, guessed_from)) {
        post(is_queued() ? from_queue(ticket, index, sequence, early) : from_grid(ticket, sequence), early);
      }
      guess_may_hold = early && !draws();
      guessed_from = sequence;
      if (early) {
        ptx::pdl_wait_and_launch_dependents();
        early = false;
        continue;
      }

      const Work& work = rings_.work.receive();
      rings_.work.advance();
      if (work.q_batch < 0) return;
      if (!work.tiles.empty()) load_q(work);
      if (draws() && !work.tiles.empty()) {
        ptx::mbarrier_wait(rings_.claim_barrier, parity);
        parity ^= 1;
      }
      ticket =
          draws() ? draw_ticket(p_.queue) : core::serpentine_item(++round, ptx::cluster_index(), ptx::cluster_count());
    }
  }

 private:
  using Reader = QueueReader<C.plans_in_lanes()>;
  static constexpr bool guesses = requires(Rings rings) { rings.guess; };

  SB_INLINE void post(const Work& work, bool as_guess) const {
    if constexpr (guesses) {
      if (as_guess) return rings_.guess.post(work);
    }
    rings_.work.post(work);
  }

  /// A guess on a grid has its sequence in it, which spares the registers for `guessed_from`.
  [[nodiscard]] SB_INLINE bool post_guess_if_it_holds(const Sequence& sequence, const Sequence& guessed_from) const {
    if constexpr (guesses) {
      const Work& guess = rings_.guess.receive();
      if (__all_sync(core::all_lanes, C.plans_in_lanes() ? sequence == guessed_from : sequence == guess.sequence)) {
        rings_.work.post(guess);
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] SB_INLINE bool is_queued() const { return C.takes_queue() && p_.grid.items == 0; }
  /// Whether another kernel plans the queue, and blocks draw its items from an atomic counter.
  [[nodiscard]] SB_INLINE bool draws() const { return is_queued() && !Reader::in_lanes(p_.queue); }
  /// Such a queue has no plan yet. But decoding is bound by memory, so it helps to fetch any keys that it will read.
  [[nodiscard]] SB_INLINE bool guesses_blindly(bool early) const { return C.plans_in_lanes() && early && draws(); }
  [[nodiscard]] SB_INLINE u32 kv_heads() const { return p_.heads.group.quotient(p_.heads.count); }

  /// The sequence whose lengths this lane needs, to find an item. Negative stands for none.
  [[nodiscard]] SB_INLINE int index_to_read(i64 ticket, bool early) const {
    if (!is_queued()) return ticket < p_.grid.items ? p_.grid.batch_of(static_cast<int>(ticket)) : -1;
    if (!guesses_blindly(early)) return Reader::own_index(p_.queue, p_.sequences);
    const auto index = static_cast<int>(blockIdx.x / kv_heads());
    return index < p_.sequences.count ? index : -1;
  }

  [[nodiscard]] SB_INLINE Work from_grid(i64 item, const Sequence& sequence) const {
    if (item >= p_.grid.items) return {.q_batch = -1};
    return p_.grid.work(sequence, p_.heads, static_cast<int>(item), ptx::cluster_size(), ptx::cluster_rank());
  }

  [[nodiscard]] SB_INLINE Work from_queue(i64 ticket, int index, const Sequence& sequence, bool early) const {
    Entry entry;
    u32 item = 0;
    if (guesses_blindly(early)) {
      if (sequence.rows.empty()) return {.q_batch = -1};
      entry = Entry::whole(sequence, index, p_.heads);
      item = blockIdx.x % kv_heads();
    } else {
      const Reader queue(p_.queue, p_.sequences, p_.heads, p_.slots.count, sequence);
      const bool extra = ticket >= queue.total().first_items;
      i64 number = extra ? ticket - queue.total().first_items : ticket;
      if (extra && number >= queue.total().extra_items) return {.q_batch = -1};
      entry = queue.find([&](const Queue::Sums& sums) { return extra ? sums.extra_items : sums.first_items; }, number);
      item = static_cast<int>(number) + (extra ? entry.blocks(p_.heads) : 0);
    }
    return entry.work(p_.sequences, p_.heads, item);
  }

  /// In a mirrored grid, a box is one warpgroup's rows.
  SB_INLINE void load_q(const Work& work) {
    const TensorMap& map = work.pack_log2 == p_.heads.exact_log2 ? p_.q : p_.q_padded;
    rings_.q.fill(C.q_tile().bytes(), [&](u32 barrier) {
      const auto load = [&](int row) {
        rings_.q_tile().from_row(row).template load<1>(map, {work.q_batch, work.token(row), work.heads.begin, 0},
                                                       barrier);
      };
      load(0);
      if (C.q_tile().rows > core::warpgroup_rows && p_.grid.mirrored_runs > 0) load(core::warpgroup_rows);
    });
  }

  const Params& p_;
  Rings rings_;
};

}  // namespace samebits::ops::attention
