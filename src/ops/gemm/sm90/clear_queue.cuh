// Clears the counter of a queue of tiles. Unlike a memset, a kernel lets the product start while earlier work drains.
#pragma once

#include "device/core/roles.cuh"
#include "ops/gemm/sm90/layout.h"

namespace samebits::ops::gemm::sm90 {

template <ClearQueueConfig C>
__global__ void __launch_bounds__(1) clear_queue(u32* counter) {
  core::follow_prior_grid();
  *counter = 0;
}

}  // namespace samebits::ops::gemm::sm90
