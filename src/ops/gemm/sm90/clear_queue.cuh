// Clears the counter of a queue of tiles. Unlike a memset, a kernel keeps the chain of PDL unbroken.
#pragma once

#include "device/core/roles.cuh"
#include "ops/gemm/sm90/layout.h"

namespace samebits::ops::gemm::sm90 {

template <ClearQueueConfig C>
__global__ void __launch_bounds__(1) clear_queue(u32* counter) {
  ptx::pdl_wait_and_launch_dependents();
  *counter = 0;
}

}  // namespace samebits::ops::gemm::sm90
