#pragma once

#include "ops/conv/common/backward.h"
#include "ops/operation.h"

namespace samebits::ops::conv {

void run_cpu(const Params& params);
void run_cpu(const Backward& problem);

namespace gpu {
/// The output may be empty.
void plan(Params params, Plan& plan);
void plan(Backward problem, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::conv
