// Chooses Hopper's kernel and grid. It is a pure function of the problem and the GPU's traits.
#pragma once

#include "ops/attention/common/plan.h"
#include "ops/attention/sm90/config.h"

namespace samebits::ops::attention::sm90 {

struct Tactic {
  Config config;
  Grid grid;           // unset in a queued call
  int prefetch_tiles;  // these two as in `Params`
  int loader_warps;
  i64 fold_floats;  // of workspace, for sums over segments that have no room in shared memory. The SMs don't change it.
  runtime::LaunchShape launch;
};

/// `reads_once` says that few blocks read each key, or that the host can't tell.
Config config_for(const Problem& problem, const Route& route, const Architecture& arch, bool reads_once);
/// Whether the registers allow a third consumer warpgroup.
bool has_room_for_three(const Config& config);

/// Throws if the problem's tuning asks for a cluster that the GPU has no room for. The problem is not empty.
Tactic choose_tactic(const Problem& problem, const Route& route, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::attention::sm90
