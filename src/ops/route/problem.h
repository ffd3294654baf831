#pragma once

#include "ops/operation.h"
#include "ops/route/spec.h"

namespace samebits::ops::route {

void run_cpu(const Problem& problem);
void run_cpu(const BackwardProblem& problem);

namespace gpu {
/// There may be no tokens.
void plan(const Problem& problem, Plan& plan);
void plan(const BackwardProblem& problem, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::route
