#pragma once

#include "ops/conv/gpu/config.h"
#include "samebits/kernels.h"

namespace samebits::ops::conv {

void run_cpu(const Params& params);

Kernel kernel_of(const Config& config);

}  // namespace samebits::ops::conv
