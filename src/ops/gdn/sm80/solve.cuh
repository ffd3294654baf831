// The portable kernel around ../common/solve.cuh. A block is one team, and its spare warps only help to load.
#pragma once

#include "ops/gdn/common/solve.cuh"
#include "ops/gdn/sm80/loads.cuh"

namespace samebits::ops::gdn::sm80 {

/// For each of the warp's records, loads q and k, sums the gates, and calls `write(solve)`.
template <Team C, class Params, class Write>
SB_INLINE void for_each_record(const Params& p, Write write) {
  static_assert(block_threads == Team::heads * core::warp_threads);
  using KeyTile = Tile<C.key_tile()>;
  const u32 shared = ptx::shared_base();
  const int warp = core::warp_index();
  ptx::pdl_wait_and_launch_dependents();
  for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
    const auto [tile, key_head, group] = p.items.at(item);
    const int member = group * Team::heads + warp;
    const int head = key_head * p.operands.ratio + member;
    const Solve<C, Params> solve = {p, shared, shared + C.shared().factors + warp * Team::warp_bytes,
                                    recurrent::find_tile(p.operands.sequences, tile, chunk_tokens),
                                    p.record(tile, head)};
    if (solve.chunk.length == 0 || solve.chunk.span.padding()) continue;

    load_tokens(KeyTile{solve.keys()}, p.k, solve.chunk, key_head);
    load_tokens(KeyTile{solve.queries()}, p.q, solve.chunk, key_head);
    if (member < p.operands.ratio) solve.sum_gates(head);
    ptx::cp_async_wait_all();
    __syncthreads();
    if (member < p.operands.ratio) write(solve);
    __syncthreads();
  }
}

template <SolveConfig C>
__global__ void __launch_bounds__(block_threads, Team::warps / Team::heads)
    gdn_solve_sm80(const __grid_constant__ PrefillParams p) {
  for_each_record<C.team()>(p, [](const auto& solve) {
    HalfBlock inverse[chunk_steps][chunk_steps];
    solve.solve_rows(inverse);
    solve.write_factors();
  });
}

}  // namespace samebits::ops::gdn::sm80
