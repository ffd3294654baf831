// Hopper's kernel around ../../common/backward/solve.cuh.
#pragma once

#include "ops/gdn/common/backward/solve.cuh"
#include "ops/gdn/sm90/backward/config.h"
#include "ops/gdn/sm90/solve.cuh"

namespace samebits::ops::gdn::sm90::backward {

/// Its items are tiles, key heads, and groups of their value heads. A warp takes one value head.
template <SolveConfig C>
__global__ void __launch_bounds__(C.team().heads* core::warp_threads, C.team().warps / C.team().heads)
    gdn_backward_solve(const __grid_constant__ Params p) {
  constexpr Team team = C.team();
  const u32 shared = ptx::shared_base();
  const int warp = core::warp_index();
  core::Ring<1, 0, false> ring(shared, shared + team.shared().barriers);
  if (threadIdx.x == 0) {
    ring.init(static_cast<int>(blockDim.x));
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
  ptx::pdl_wait_and_launch_dependents();

  for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
    const Items::Place place = p.items.at(item);
    const int member = place.part * team.heads + warp;
    const int head = place.head * p.operands.ratio + member;
    const Solver<team, Params> body = {{p, shared, shared + team.shared().factors + warp * team.warp_bytes,
                                        recurrent::find_tile(p.operands.sequences, place.outer, chunk_tokens),
                                        p.record(place.outer, head)}};
    if (body.solve.chunk.length == 0 || body.solve.chunk.span.padding()) continue;

    if (warp == 0) {
      auto loader = ring;
      loader.fill(2 * team.key_tile().bytes(), [&](u32 barrier) { load_vectors(body.solve, place.head, barrier); });
    }
    if (member < p.operands.ratio) body.solve.sum_gates(head);
    ring.wait_until_full();
    if (member < p.operands.ratio) {
      HalfBlock solution[chunk_steps][chunk_steps];
      body.solve_rows(solution);
      body.write_factors();
    }
    ptx::mbarrier_arrive(ring.empty_barrier());
    ring.advance();
    __syncwarp();
  }
}

}  // namespace samebits::ops::gdn::sm90::backward
