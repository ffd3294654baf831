// Chooses a kernel and a schedule. Planning is a pure function, and no choice changes a result's bits.
#pragma once

#include "ops/attention/config.h"
#include "ops/attention/problem.h"
#include "runtime/gpu.h"

namespace samebits::ops::attention {

struct Plan {
  Config config;
  Schedule schedule;
  runtime::LaunchShape launch;
};

Config config_for(const Problem& problem);
Kernel kernel_of(const Config& config);
Kernel kernel_of(const TransposeConfig& config);

/// Throws if `tuning` asks for what has no kernel. The output is not empty.
Plan plan(const Problem& problem, const AttentionTuning& tuning, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::attention
