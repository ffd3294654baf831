#pragma once

#include "ops/gemm/check.h"
#include "ops/moe/common/config.h"
#include "ops/operation.h"
#include "samebits/moe.h"

namespace samebits::ops::moe {

struct Arguments {
  Operand x;
  Experts experts;
  Routing routing;
  MutableTensorView out;
  MoeOptions options;
};

/// A checked call, as its four steps. They hand on their results in scratch memory.
struct Problem {
  SortConfig sort_config;
  SortParams sort;
  gemm::Arguments gate_up;
  gemm::Arguments down;
  SumConfig sum_config;
  SumParams sum;
  i64 scratch_bytes = 0;  // without the products' own workspace
};

/// Checks devices, types, shapes and strides, and looks at no pointer. Returns the problem's `scratch_bytes`.
i64 check_call(const Arguments& call);
/// The call has passed `check_call`, but for its products. To measure, `scratch` may be null.
Problem lay_out(const Arguments& call, void* scratch);

// The output is not empty, and the sort has pairs.

void sort_cpu(const Problem& problem);
void sum_cpu(const SumConfig& config, const SumParams& sum);

namespace gpu {
void plan_sort(const Problem& problem, Plan& plan);
void plan_sum(const SumConfig& config, const SumParams& sum, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::moe
