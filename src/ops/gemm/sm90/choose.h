// Chooses a kernel and a schedule. Planning is a pure function, and no choice changes a result's bits.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "ops/gemm/common/config.h"
#include "ops/gemm/problem.h"
#include "runtime/gpu.h"

namespace samebits::ops::gemm {

struct Block {
  int m;
  int n;
};

/// A list that needs no allocation.
struct Blocks {
  std::array<Block, 20> all = {};
  std::size_t count = 0;

  [[nodiscard]] std::span<const Block> span() const { return {all.data(), count}; }
};

struct Plan {
  Config config;
  Schedule schedule;
  int k_blocks;
  int early_stages;
  int l2_fetch_bytes;
  bool streams_b;  // no row of `b` is loaded twice, so L2 needn't keep it
  bool uses_queue;

  [[nodiscard]] runtime::LaunchShape launch(const Fleet& fleet) const {
    return {.blocks = fleet.clusters * fleet.shape.size(),
            .threads = config.threads(),
            .cluster = fleet.shape.size(),
            .shared_bytes = config.shared_bytes()};
  }
};

/// Whether the kernel reads `b` as it lies, with N dense.
bool reads_b_transposed(const Problem& problem);

/// All of the `Config` but its tile.
Config features_of(const Problem& problem, const GemmTuning& tuning = {});
/// The tiles that have a kernel with these features.
Blocks blocks(const Config& features);
Config with_block(Config config, Block block);
Kernel kernel_of(const Config& config);
Kernel kernel_of(const ClearQueue& config);

/// Throws if `tuning` asks for what has no kernel. The output is not empty.
Plan plan(const Problem& problem, const GemmTuning& tuning, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::gemm
