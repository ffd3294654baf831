// Who waits for whom in Blackwell's GEMM, and which block computes which tile. It is written against a `Pipeline`
// (pipeline.cuh), so that it holds no instructions and the host can use it too.
//
//   load ─full→ (transform ─transformed→) MMA ─tmem_full→ epilogue
//     ↑──────────────── empty ────────────┘ ↑─── tmem_empty ───┘
//
// A CTA pair issues its MMAs from its even block, the *leader*, whose MMA warp waits at that block's barriers.
#pragma once

#include "common/base.h"
#include "ops/gemm/common/schedule.h"

namespace samebits::ops::gemm::sm100 {

/// Each stage has the first three, and each accumulator buffer the next two. The last two guard CLC's reply.
enum class Barrier : u8 { full, transformed, empty, tmem_full, tmem_empty, clc_full, clc_empty };
inline constexpr int barrier_kinds = 7;
inline constexpr int max_slots = 8;  // of any kind

inline constexpr int transform_warps = 4;
inline constexpr int epilogue_warps = 8;
inline constexpr int reply_bytes = 16;

struct Protocol {
  int stages;
  int tmem_buffers;
  int part_stages;  // the sums are promoted after so many stages; 0 means only after all of K
  int load_bytes;   // in one block's stage
  bool paired;
  bool transforms;  // transform warps work on each stage between its load and its MMAs

  [[nodiscard]] constexpr int pair_size() const { return paired ? 2 : 1; }
  [[nodiscard]] constexpr int leader(int rank) const { return paired ? rank & ~1 : rank; }
  /// Whether a pair's loads all signal its leader. Transform warps must learn of their own block's loads.
  [[nodiscard]] constexpr bool loads_signal_leader() const { return paired && !transforms; }
  [[nodiscard]] constexpr int mailbox_readers() const {
    return 1 + epilogue_warps + (transforms ? transform_warps : 0);
  }

  /// The arrivals that complete a phase, in the live cluster. A count for the launch's other shape would hang.
  [[nodiscard]] constexpr int arrivals(Barrier barrier, int cluster_size) const {
    switch (barrier) {
      case Barrier::transformed: return transform_warps * pair_size();
      case Barrier::empty: return cluster_size / pair_size();
      case Barrier::tmem_empty: return epilogue_warps * pair_size();
      case Barrier::clc_empty: return cluster_size;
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
struct PipelineState {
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

/// What the load warp needs to find its tiles.
struct Work {
  const Schedule& schedule;
  core::Coord extent;  // of a tile
  int k_blocks;
  bool launch_control;
};

/// Cancels a cluster that has not started (CLC), to do its work. The result is the block that this one stands in for,
/// or negative if there is none, after which nobody may ask again.
template <class Pipeline>
constexpr int steal_block(Pipeline& pipe, PipelineState& reply) {
  pipe.expect(Barrier::clc_full, 0, reply_bytes);
  if (pipe.rank() == 0) {
    pipe.wait(Barrier::clc_empty, 0, reply.parity ^ 1);
    pipe.ask_for_cluster();
  }
  pipe.wait(Barrier::clc_full, 0, reply.parity);
  const int first = pipe.read_reply();
  pipe.arrive(Barrier::clc_empty, 0, 0);
  reply.advance(1);
  return first < 0 ? first : first + pipe.rank();
}

/// The grid is a row of preferred clusters, which take the items in turn. Where the hardware has put several fallback
/// clusters in place of one, each does its part of those items. So a tile follows from a block's index alone, and the
/// items keep their order under any mix. With launch control the row is as long as the items are many.
template <class Pipeline, class Find, class Visit>
constexpr void walk_tiles(Pipeline& pipe, const Work& work, Find find, Visit visit) {
  const Schedule& schedule = work.schedule;
  const int size = schedule.preferred.shape.size();
  const ClusterSet& cluster_set = schedule.cluster_set(pipe.cluster_size());
  PipelineState reply;
  for (int block = pipe.block(); block >= 0; block = work.launch_control ? steal_block(pipe, reply) : -1) {
    const core::Coord place = cluster_set.place(pipe.rank(), block % size / pipe.cluster_size());
    Item item = {};
    for (int index = block / size; index < schedule.items && find(index, item); index += schedule.preferred.clusters) {
      Tile tile = schedule.tile(item, place, work.extent, work.k_blocks);
      if (item.matrix < 0) {
        tile.matrix = tile.k_blocks = 0;
        tile.zero_fill = 1;
      }
      visit(tile);
    }
  }
}

/// The load warp's loop. `load(tile, block, stage)` starts the copies of the block's shares.
template <class Pipeline, class Find, class Load>
constexpr void run_load_warp(Pipeline& pipe, const Work& work, Find find, Load load) {
  const Protocol protocol = pipe.protocol();
  const bool for_pair = protocol.loads_signal_leader();
  PipelineState stage;
  walk_tiles(pipe, work, find, [&](const Tile& tile) {
    pipe.send(tile);
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance(protocol.stages)) {
      pipe.wait(Barrier::empty, stage.slot, stage.parity ^ 1);
      if (!for_pair || pipe.rank() % 2 == 0)
        pipe.expect(Barrier::full, stage.slot, protocol.load_bytes * (for_pair ? 2 : 1));
      load(tile, block, stage.slot);
    }
  });
  // Nothing promises that launch control works once the next grid may start, so that waits for the last reply.
  pipe.let_next_grid_start();
  pipe.send_end();
  // A commit arrives some time after its thread has moved on, and must find this block still here.
  for (int i = 0; i < protocol.stages; ++i, stage.advance(protocol.stages)) {
    pipe.wait(Barrier::empty, stage.slot, stage.parity ^ 1);
  }
}

/// Each transform warp calls this for each stage of a tile. It calls `transform(stage)`.
template <class Pipeline, class Transform>
constexpr void transform_stage(Pipeline& pipe, PipelineState& stage, Transform transform) {
  const Protocol protocol = pipe.protocol();
  pipe.wait(Barrier::full, stage.slot, stage.parity);
  transform(stage.slot);
  pipe.arrive(Barrier::transformed, stage.slot, protocol.leader(pipe.rank()));
  stage.advance(protocol.stages);
}

/// The MMA warp's loop. In a leader, `multiply(stage, buffer, accumulate)` issues a stage's MMAs.
template <class Pipeline, class Multiply>
constexpr void run_mma_warp(Pipeline& pipe, Multiply multiply) {
  const Protocol protocol = pipe.protocol();
  const auto cluster = static_cast<u16>((1 << pipe.cluster_size()) - 1);
  const auto pair = static_cast<u16>((protocol.paired ? 3 : 1) << pipe.rank());
  PipelineState stage;
  PipelineState sums;
  pipe.follow([&](const Tile& /*tile*/, int k_blocks) {
    if (pipe.rank() != protocol.leader(pipe.rank())) return;
    for (int block = 0; block < k_blocks; ++block, stage.advance(protocol.stages)) {
      if (protocol.starts_part(block)) pipe.wait(Barrier::tmem_empty, sums.slot, sums.parity ^ 1);
      pipe.wait(protocol.transforms ? Barrier::transformed : Barrier::full, stage.slot, stage.parity);
      multiply(stage.slot, sums.slot, !protocol.starts_part(block));
      pipe.commit(Barrier::empty, stage.slot, cluster);
      if (!protocol.ends_part(block, k_blocks)) continue;
      pipe.commit(Barrier::tmem_full, sums.slot, pair);
      sums.advance(protocol.tmem_buffers);
    }
  });
}

/// Each epilogue warp calls this for a tile. It calls `take(part, buffer)` on each partial sum, or on the whole one.
template <class Pipeline, class Take>
constexpr void take_sums(Pipeline& pipe, PipelineState& sums, int k_blocks, Take take) {
  const Protocol protocol = pipe.protocol();
  const int parts = protocol.part_stages > 0 ? ceil_div(k_blocks, protocol.part_stages) : lesser(k_blocks, 1);
  for (int part = 0; part < parts; ++part, sums.advance(protocol.tmem_buffers)) {
    pipe.wait(Barrier::tmem_full, sums.slot, sums.parity);
    take(part, sums.slot);
    pipe.arrive(Barrier::tmem_empty, sums.slot, protocol.leader(pipe.rank()));
  }
}

}  // namespace samebits::ops::gemm::sm100
