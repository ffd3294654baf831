// Chooses the portable kernel's tile. It is a pure function of the problem and the GPU's traits.
#pragma once

#include "ops/gemm/common/plan.h"
#include "ops/gemm/sm80/config.h"

namespace samebits::ops::gemm::sm80 {

/// Targets with the same kind of SM share their kernels.
inline u16 shared_kib_on(const Architecture& arch) {
  return arch.shared_kib < large_sm_kib ? small_sm_kib : large_sm_kib;
}

/// All of the `Config` but its tile.
gemm::Config portable_features(const Problem& problem, const Architecture& arch);

/// The tiles that have a kernel with these features.
Blocks blocks(const gemm::Config& features);

/// How many blocks an SM runs at once.
int resident_blocks(const Config& config, const Architecture& arch);

/// Throws if the problem's tuning asks for what has no kernel. The problem is not empty.
Config choose(const Problem& problem, const gemm::Config& features, const runtime::GpuTraits& gpu);

}  // namespace samebits::ops::gemm::sm80
