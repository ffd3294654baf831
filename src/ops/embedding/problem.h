#pragma once

#include "ops/embedding/common/config.h"
#include "ops/operation.h"

namespace samebits::ops::embedding {

void look_up_on_cpu(const Problem& problem);
void sum_on_cpu(const Problem& problem);

/// There may be no tokens, and the table may be empty.
void plan_look_up(const Problem& problem, Plan& plan);
void plan_sum(const Problem& problem, Plan& plan);

}  // namespace samebits::ops::embedding
