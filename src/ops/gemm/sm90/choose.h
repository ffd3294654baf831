// Chooses Hopper's tile, cluster and schedule. It is a pure function of the problem and the GPU's traits.
#pragma once

#include "ops/gemm/common/plan.h"
#include "ops/gemm/sm90/layout.h"

namespace samebits::ops::gemm::sm90 {

struct Tactic {
  Config config;
  Schedule schedule;
  int shared_bytes;
  int k_blocks;
  int prefetch_stages;
  int l2_fetch_bytes;
  bool streams_b;  // no row of `b` is loaded twice, so L2 needn't keep it
  bool uses_queue;

  [[nodiscard]] runtime::LaunchShape launch(const ClusterSet& set) const {
    return {.blocks = set.clusters * set.shape.size(),
            .threads = config.threads(),
            .cluster = set.shape.size(),
            .shared_bytes = shared_bytes};
  }
};

/// The tiles that have a kernel with these features.
Blocks blocks(const Config& features);

/// Throws if the problem's tuning asks for what has no kernel. The problem is not empty.
Tactic choose_tactic(const Problem& problem, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::gemm::sm90
