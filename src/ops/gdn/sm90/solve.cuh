// Hopper's kernel around ../common/solve.cuh. It loads q and k by TMA, and may run beside the sweep.
#pragma once

#include "device/core/ring.cuh"
#include "device/core/tile.cuh"
#include "device/ptx/exchange.cuh"
#include "ops/gdn/common/solve.cuh"
#include "ops/gdn/sm90/config.h"

namespace samebits::ops::gdn::sm90 {

template <Team C, class Params>
SB_INLINE void load_vectors(const Solve<C, Params>& solve, int key_head, u32 barrier) {
  using KeyTile = core::SharedTile<C.key_tile()>;
  const recurrent::TokenTile& chunk = solve.chunk;
  const ptx::Coordinates origin = {static_cast<int>(chunk.span.batch), chunk.span.first + chunk.start, key_head, 0};
  KeyTile{solve.keys()}.template load<1>(solve.p.k, origin, barrier);
  KeyTile{solve.queries()}.template load<1>(solve.p.q, origin, barrier);
}

/// Gives a warp its items. A team has a warp for each value head that reads its key head, up to `Team::heads`.
class SolveScheduler {
 public:
  struct Work {
    int tile;
    int key_head;
    int head;  // negative if the item has none for this warp
  };

  SB_INLINE explicit SolveScheduler(const PrefillParams& p)
      : p_(p),
        team_warps_(lesser(p.operands.ratio, Team::heads)),
        team_(core::warp_index() / team_warps_),
        member_(core::warp_index() % team_warps_) {}

  [[nodiscard]] SB_INLINE int team_warps() const { return team_warps_; }
  [[nodiscard]] SB_INLINE int team() const { return team_; }
  [[nodiscard]] SB_INLINE bool leads() const { return member_ == 0; }
  [[nodiscard]] SB_INLINE u32 first() const { return team_ * gridDim.x + blockIdx.x; }
  [[nodiscard]] SB_INLINE u32 step() const { return blockDim.x / core::warp_threads / team_warps_ * gridDim.x; }

  /// While the sweep waits, dense sequences take turns, so that it can start on all of them.
  [[nodiscard]] SB_INLINE Work at(u32 item) const {
    const recurrent::Sequences& sequences = p_.operands.sequences;
    const auto [rank, key_head, group] = p_.items.at(item);
    const int tile = p_.overlapped && !sequences.packed
                         ? sequences.first_tile(rank % sequences.count, chunk_tokens) + rank / sequences.count
                         : rank;
    const int place = group * Team::heads + member_;
    return {tile, key_head, place < p_.operands.ratio ? key_head * p_.operands.ratio + place : -1};
  }

  /// Marks the warp's records as unwritten, for the whole GPU.
  SB_INLINE void clear_flags() const {
    for (u32 item = first() + core::lane_index() * step(); item < p_.items.count; item += core::warp_threads * step()) {
      if (const Work work = at(item); work.head >= 0) *static_cast<u32*>(p_.progress(work.tile, work.head)) = unwritten;
    }
    __threadfence();
  }

 private:
  const PrefillParams& p_;
  int team_warps_;
  int team_;
  int member_;
};

/// Holds a warp back while it is far ahead of a running sweep, which then still finds q, k and the records in L2. It
/// gives up after a while.
SB_INLINE void throttle(const PrefillParams& p, const SolveScheduler::Work& work, int chunk) {
  constexpr int most_ahead = 12;  // chunks
  if (chunk < most_ahead) return;
  const auto is_taken = [&](int behind) {
    return ptx::peek_at_flag(p.progress(work.tile - behind, work.head)) == taken;
  };
#pragma unroll 1
  for (int tries = 0; tries < 64; ++tries) {
    const bool running = is_taken(chunk);
    if (is_taken(most_ahead) || !running) break;
  }
  __syncwarp();
}

/// The sweep can't start before every block of this kernel has, and these depend on no other block. So a sweep that
/// waits for records always gets them, on any number of SMs.
template <SolveConfig C>
__global__ void __launch_bounds__(Team::warps* core::warp_threads, 1)
    gdn_solve(const __grid_constant__ PrefillParams p) {
  constexpr Team team = C.team();
  const SolveScheduler scheduler(p);
  const u32 shared = ptx::shared_base() + scheduler.team() * team.shared().bytes;
  const u32 own = shared + team.shared().factors + core::warp_index() % scheduler.team_warps() * Team::warp_bytes;
  core::Ring<1, 0, false> ring(shared, shared + team.shared().barriers);
  if (scheduler.leads() && core::lane_index() == 0) {
    ptx::prefetch(p.q);
    ptx::prefetch(p.k);
    ring.init(scheduler.team_warps() * core::warp_threads);
    ptx::fence_mbarrier_init();
  }
  ptx::pdl_wait();
  if (p.overlapped) scheduler.clear_flags();
  __syncthreads();
  ptx::pdl_launch_dependents();

  for (u32 item = scheduler.first(); item < p.items.count; item += scheduler.step()) {
    const SolveScheduler::Work work = scheduler.at(item);
    const Solve<team, PrefillParams> body = {p, shared, own,
                                             recurrent::find_tile(p.operands.sequences, work.tile, chunk_tokens),
                                             p.record(work.tile, work.head)};
    if (body.chunk.length == 0 || body.chunk.span.padding()) continue;

    if (p.overlapped && scheduler.leads()) throttle(p, work, body.chunk.start / chunk_tokens);
    if (scheduler.leads()) {
      auto loader = ring;
      loader.fill(2 * team.key_tile().bytes(), [&](u32 barrier) { load_vectors(body, work.key_head, barrier); });
    }
    if (work.head >= 0) body.sum_gates(work.head);
    ring.wait_until_full();
    if (work.head >= 0) {
      HalfBlock inverse[chunk_steps][chunk_steps];
      body.solve_rows(inverse);
      body.write_factors();
    }
    ptx::mbarrier_arrive(ring.empty_barrier());
    ring.advance();
    __syncwarp();
    if (p.overlapped && work.head >= 0 && core::lane_index() == 0)
      ptx::store_release(p.progress(work.tile, work.head), written);
  }
}

}  // namespace samebits::ops::gdn::sm90
