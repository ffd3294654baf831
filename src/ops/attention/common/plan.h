// Chooses a kernel and a schedule. Planning is a pure function, and no choice changes a result's bits.
#pragma once

#include "ops/attention/common/config.h"
#include "ops/attention/problem.h"
#include "ops/attention/sm100/config.h"
#include "runtime/gpu.h"

namespace samebits::ops::attention {

/// What a call's shapes decide, on any GPU: its kernel, and what it needs in the workspace.
struct Route {
  Config config;
  Heads heads;
  bool queued;       // the items are planned on the device
  bool has_planner;  // by a kernel of its own
  int slots;         // for pieces; with none, no sequence is spread
  int max_blocks;    // no launch has more
  bool folds_away;   // a block may need the workspace for its sum over segments
};

struct Plan {
  Config config;    // the route's, perhaps with more rows in a block
  Grid grid;        // unless queued
  int early_tiles;  // these two as in `Params`
  int loader_warps;
  runtime::LaunchShape launch;
};

/// Blackwell takes the same route. Its workspace is never more than Hopper's: where it has to align V, Hopper
/// transposes it.
struct Sm100Plan {
  Sm100Config config;
  Grid grid;  // unless queued
  runtime::LaunchShape launch;
};

/// `reads_once`: few blocks read each key, or the host can't tell.
Config config_for(const Problem& problem, bool reads_once);
/// Whether the registers allow a third consumer warpgroup.
bool has_room_for_three(const Config& config);
Kernel kernel_of(const Config& config);
/// Throws for a call that Blackwell's kernel doesn't cover.
Sm100Config sm100_config_for(const Problem& problem, const runtime::Architecture& arch);
Kernel kernel_of(const Sm100Config& config);
Kernel kernel_of(const TransposeConfig& config);
Kernel kernel_of(const QueueConfig& config);
Kernel kernel_of(const CombineConfig& config);

/// The output is not empty.
Route route(const Problem& problem, const AttentionTuning& tuning);

/// Throws if `tuning` asks for a cluster that the GPU has no room for.
Plan plan(const Problem& problem, const Route& route, const AttentionTuning& tuning, const runtime::GpuTraits& gpu);
Sm100Plan sm100_plan(const Problem& problem, const Route& route, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::attention
