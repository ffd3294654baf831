// Chooses Hopper's tile, cluster and schedule. It is a pure function of the problem and the GPU's traits.
#pragma once

#include "ops/gemm/common/plan.h"
#include "ops/gemm/sm90/layout.h"

namespace samebits::ops::gemm::sm90 {

struct Tactic {
  Config config;
  Schedule schedule;
  int resident_clusters;  // of the preferred shape, that can run at once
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

using Shares = std::array<Schedule, max_merged>;

/// A schedule for each product, on clusters of its own, given the tactic for all of them stacked. There is none where
/// that would take longer than a launch for each.
std::optional<Shares> share_out(std::span<const Problem> products, const Tactic& stacked);

}  // namespace samebits::ops::gemm::sm90
