// Chooses Blackwell's kernel and schedule. Nobody has timed them, so this is a rule of thumb and not a cost model.
#pragma once

#include "ops/gemm/common/plan.h"
#include "ops/gemm/sm100/config.h"

namespace samebits::ops::gemm::sm100 {

struct Tactic {
  Config config;
  Schedule schedule;
  int k_blocks;
  bool launch_control;

  /// One launch has both shapes. The hardware forms a preferred cluster wherever it can.
  [[nodiscard]] runtime::LaunchShape launch() const {
    const int preferred = schedule.preferred.shape.size();
    const int fallback = schedule.fallback.shape.size();
    return {.blocks = schedule.preferred.clusters * preferred,
            .threads = config.threads(),
            .cluster = fallback,
            .shared_bytes = config.shared().bytes,
            .preferred_cluster = preferred > fallback ? preferred : 0};
  }
};

/// The tiles that have a kernel with these features, widest first.
Blocks blocks(const gemm::Config& features, int pair_size);
Config config_of(const gemm::Config& features, Block block, int pair_size);

/// The same kernel as `arch` has it. The depth of its MMAs follows from the types alone, since it may change the bits.
constexpr Config fitted_to(const Architecture& arch, Config config) {
  config.gemm.shared_kib = arch.shared_kib;
  config.double_k = arch.double_k && config.mma().kind != core::MmaKind::f16;
  return config;
}

/// Throws if the problem's tuning asks for what has no kernel. The problem is not empty.
Tactic choose_tactic(const Problem& problem, const Plan& plan);

}  // namespace samebits::ops::gemm::sm100
