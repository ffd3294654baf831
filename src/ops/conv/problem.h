#pragma once

#include "ops/conv/common/config.h"
#include "ops/operation.h"

namespace samebits::ops::conv {

void run_cpu(const Params& params);

namespace gpu {
/// The output may be empty.
void plan(Params params, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::conv
