// The portable kernel around ../../common/backward/solve.cuh.
#pragma once

#include "ops/gdn/common/backward/solve.cuh"
#include "ops/gdn/sm80/backward/config.h"
#include "ops/gdn/sm80/solve.cuh"

namespace samebits::ops::gdn::sm80::backward {

template <SolveConfig C>
__global__ void __launch_bounds__(block_threads, Team::warps / Team::heads)
    gdn_backward_solve_sm80(const __grid_constant__ Params p) {
  for_each_record<C.team()>(p, [](const auto& solve) {
    const Solver<C.team(), Params> solver = {solve};
    HalfBlock solution[chunk_steps][chunk_steps];
    solver.solve_rows(solution);
    solver.write_factors();
  });
}

}  // namespace samebits::ops::gdn::sm80::backward
