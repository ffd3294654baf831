// Who waits for whom in Blackwell's GEMM, and which block computes which tile. It is written against a `Machine`
// (sm100_machine.cuh), so that it holds no instructions and the host can use it too.
//
//   loader ─loaded→ (preparers ─prepared→) multiplier ─summed→ finishers
//      ↑────────────── consumed ──────────────┘ ↑──── drained ────┘
//
// A pair has one multiplier, in its even block: the leader. The barriers that it waits at are those of that block.
#pragma once

#include "common/base.h"
#include "ops/gemm/common/schedule.h"

namespace samebits::ops::gemm::sm100 {

/// Each stage has one of the first three, and each buffer of sums one of the next two. The last two guard the reply of
/// cluster launch control.
enum class Barrier : u8 { loaded, prepared, consumed, summed, drained, replied, reply_read };
inline constexpr int barrier_kinds = 7;
inline constexpr int max_slots = 8;  // of any kind

inline constexpr int preparer_warps = 4;
inline constexpr int finisher_warps = 8;
inline constexpr int reply_bytes = 16;

struct Protocol {
  int stages;
  int sum_buffers;
  int part_stages;  // after so many, the finishers take the sums. 0: after all of K.
  int load_bytes;   // that land in one block's stage
  bool paired;
  bool prepared;  // warps work on each stage between its load and its products

  [[nodiscard]] constexpr int pair_size() const { return paired ? 2 : 1; }
  [[nodiscard]] constexpr int leader(int rank) const { return paired ? rank & ~1 : rank; }
  /// Whether a pair's loads all signal its leader. Preparers have to learn of their own block's.
  [[nodiscard]] constexpr bool loads_signal_leader() const { return paired && !prepared; }
  [[nodiscard]] constexpr int mail_readers() const { return 1 + finisher_warps + (prepared ? preparer_warps : 0); }

  /// What completes a phase. It follows from the live cluster: a count for the launch's other shape would hang.
  [[nodiscard]] constexpr int arrivals(Barrier barrier, int cluster_size) const {
    switch (barrier) {
      case Barrier::prepared: return preparer_warps * pair_size();
      case Barrier::consumed: return cluster_size / pair_size();
      case Barrier::drained: return finisher_warps * pair_size();
      case Barrier::reply_read: return cluster_size;
      default: return 1;
    }
  }

  [[nodiscard]] constexpr bool starts_part(int block) const {
    return (part_stages > 0 ? block % part_stages : block) == 0;
  }
  [[nodiscard]] constexpr bool ends_part(int block, int k_blocks) const {
    return block + 1 == k_blocks || starts_part(block + 1);
  }
};

/// A role's place in a ring. A fresh barrier counts as having completed the phase before its first, so the side that
/// starts waits for `parity ^ 1`.
struct Cursor {
  int slot = 0;
  u32 parity = 0;

  constexpr void advance(int slots) {
    if (++slot < slots) return;
    slot = 0;
    parity ^= 1;
  }
};

/// The slices of an operand's tile that one block loads, and the ranks that it sends them to. Tiles are cut for the
/// preferred shape, so that one tensor map serves both: a block of the fallback shape loads several slices.
struct Share {
  int slices;  // of the whole tile
  int first;
  int count;
  u16 ranks;
};

constexpr Share share_of_a(ClusterShape preferred, ClusterShape live, int rank) {
  const int count = preferred.n / live.n;
  return {preferred.n, live.place(rank).column * count, count, live.same_row(rank)};
}

/// A block of a pair holds half of b's tile, which it shares with the blocks of its own parity.
constexpr Share share_of_b(ClusterShape preferred, ClusterShape live, int rank, bool paired) {
  const int count = preferred.m / live.m;
  if (!paired) return {preferred.m, live.place(rank).row * count, count, live.same_column(rank)};
  return {preferred.m / 2, live.place(rank).row / 2 * count, count,
          static_cast<u16>(live.same_column(rank) & 0x5 << rank % 2)};
}

/// What the loader needs to find its tiles.
struct Work {
  const Schedule& schedule;
  core::Cell extent;  // of a tile
  int k_blocks;
  bool launch_control;
};

/// Takes over a cluster of the grid that has not started. The result is the block that this one stands in for, or
/// negative if there is none, after which nobody may ask again.
template <class Machine>
constexpr int take_over_block(Machine& m, Cursor& reply) {
  m.expect(Barrier::replied, 0, reply_bytes);
  if (m.rank() == 0) {
    m.wait(Barrier::reply_read, 0, reply.parity ^ 1);
    m.ask_for_cluster();
  }
  m.wait(Barrier::replied, 0, reply.parity);
  const int first = m.read_reply();
  m.arrive(Barrier::reply_read, 0, 0);
  reply.advance(1);
  return first < 0 ? first : first + m.rank();
}

/// The grid is a row of preferred clusters, which take the items in turn. Where the hardware has put several fallback
/// clusters in place of one, each does its part of those items. So a tile follows from a block's index alone, and the
/// items keep their order under any mix. With launch control the row is as long as the items are many.
template <class Machine, class Find, class Visit>
constexpr void walk_tiles(Machine& m, const Work& work, Find find, Visit visit) {
  const Schedule& schedule = work.schedule;
  const int size = schedule.preferred.shape.size();
  const ClusterSet& cluster_set = schedule.cluster_set(m.cluster_size());
  Cursor reply;
  for (int block = m.block(); block >= 0; block = work.launch_control ? take_over_block(m, reply) : -1) {
    const core::Cell place = cluster_set.place(m.rank(), block % size / m.cluster_size());
    Item item = {};
    for (int index = block / size; index < schedule.items && find(index, item); index += schedule.preferred.clusters) {
      Tile tile = schedule.tile(item, place, work.extent, work.k_blocks);
      if (item.matrix < 0) {
        tile.matrix = tile.k_blocks = 0;
        tile.blank = 1;
      }
      visit(tile);
    }
  }
}

/// One warp of each block. `load(tile, block, stage)` starts the copies of the block's shares.
template <class Machine, class Find, class Load>
constexpr void run_loader(Machine& m, const Work& work, Find find, Load load) {
  const Protocol protocol = m.protocol();
  const bool for_pair = protocol.loads_signal_leader();
  Cursor stage;
  walk_tiles(m, work, find, [&](const Tile& tile) {
    m.send(tile);
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance(protocol.stages)) {
      m.wait(Barrier::consumed, stage.slot, stage.parity ^ 1);
      if (!for_pair || m.rank() % 2 == 0)
        m.expect(Barrier::loaded, stage.slot, protocol.load_bytes * (for_pair ? 2 : 1));
      load(tile, block, stage.slot);
    }
  });
  m.send_end();
  // A commit arrives some time after its thread has moved on, and must find this block still here.
  for (int i = 0; i < protocol.stages; ++i, stage.advance(protocol.stages)) {
    m.wait(Barrier::consumed, stage.slot, stage.parity ^ 1);
  }
}

/// Each preparer warp, for each stage of a tile. It calls `prepare(stage)`.
template <class Machine, class Prepare>
constexpr void prepare_stage(Machine& m, Cursor& stage, Prepare prepare) {
  const Protocol protocol = m.protocol();
  m.wait(Barrier::loaded, stage.slot, stage.parity);
  prepare(stage.slot);
  m.arrive(Barrier::prepared, stage.slot, protocol.leader(m.rank()));
  stage.advance(protocol.stages);
}

/// One warp of each block. In a leader, `multiply(stage, buffer, accumulate)` issues a stage's products.
template <class Machine, class Multiply>
constexpr void run_multiplier(Machine& m, Multiply multiply) {
  const Protocol protocol = m.protocol();
  const auto cluster = static_cast<u16>((1 << m.cluster_size()) - 1);
  const auto pair = static_cast<u16>((protocol.paired ? 3 : 1) << m.rank());
  Cursor stage;
  Cursor sums;
  m.follow([&](const Tile& /*tile*/, int k_blocks) {
    if (m.rank() != protocol.leader(m.rank())) return;
    for (int block = 0; block < k_blocks; ++block, stage.advance(protocol.stages)) {
      if (protocol.starts_part(block)) m.wait(Barrier::drained, sums.slot, sums.parity ^ 1);
      m.wait(protocol.prepared ? Barrier::prepared : Barrier::loaded, stage.slot, stage.parity);
      multiply(stage.slot, sums.slot, !protocol.starts_part(block));
      m.commit(Barrier::consumed, stage.slot, cluster);
      if (!protocol.ends_part(block, k_blocks)) continue;
      m.commit(Barrier::summed, sums.slot, pair);
      sums.advance(protocol.sum_buffers);
    }
  });
}

/// Each finisher warp, for one tile. It calls `take(part, buffer)` on each partial sum, or on the whole one.
template <class Machine, class Take>
constexpr void take_sums(Machine& m, Cursor& sums, int k_blocks, Take take) {
  const Protocol protocol = m.protocol();
  const int parts = protocol.part_stages > 0 ? ceil_div(k_blocks, protocol.part_stages) : lesser(k_blocks, 1);
  for (int part = 0; part < parts; ++part, sums.advance(protocol.sum_buffers)) {
    m.wait(Barrier::summed, sums.slot, sums.parity);
    take(part, sums.slot);
    m.arrive(Barrier::drained, sums.slot, protocol.leader(m.rank()));
  }
}

}  // namespace samebits::ops::gemm::sm100
