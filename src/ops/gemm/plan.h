// Chooses a kernel and a schedule. Planning is a pure function, and no choice changes a result's bits.
#pragma once

#include <span>

#include "ops/gemm/config.h"
#include "ops/gemm/problem.h"
#include "runtime/gpu.h"

namespace samebits::ops::gemm {

struct Block {
  int m;
  int n;
};

struct Plan {
  Config config;
  Schedule schedule;
  runtime::LaunchShape launch;
};

/// Whether the kernel reads `b` as it lies, with N dense.
bool reads_b_transposed(const Problem& problem);

/// The output tiles that have a kernel.
std::span<const Block> blocks(bool b_transposed);

Config config_for(const Problem& problem, Block block);
Kernel kernel_of(const Config& config);

/// Throws if `tuning` asks for what has no kernel. The output is not empty.
Plan plan(const Problem& problem, const GemmTuning& tuning, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::gemm
