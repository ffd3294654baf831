// Clears the counter of a queue of tiles. Unlike a memset, a kernel lets the product start while earlier work drains.
#pragma once

#include "device/core/roles.cuh"

namespace samebits::ops::gemm {

__global__ void __launch_bounds__(1) clear_queue(u32* counter) {
  core::follow_prior_grid();
  *counter = 0;
}

}  // namespace samebits::ops::gemm
