#pragma once

#include "ops/gemm/check.h"
#include "ops/moe/common/config.h"
#include "ops/moe/common/unweigh.h"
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

/// `width` is H.
void check_experts(const Experts& experts, const MoeOptions& options, i64 width, Device device);
void check_routing(const Routing& routing, i64 tokens, Device device);
/// A kernel indexes this array as a flat one.
void check_dense(const check::Named& view);
/// Checks devices, types, shapes and strides, and looks at no pointer. Returns the problem's `scratch_bytes`.
i64 check_call(const Arguments& call);
/// The call has passed `check_call`, but for its products. To measure, `scratch` may be null.
Problem lay_out(const Arguments& call, void* scratch);

// The steps that are not products. Their rows are not empty.

void sort_cpu(const SortConfig& config, const SortParams& sort);
void sum_cpu(const SumConfig& config, const SumParams& sum);
void unweigh_cpu(const UnweighConfig& config, const UnweighParams& params);

void plan_sort(const SortConfig& config, SortParams params, Plan& plan);
void plan_sum(const SumConfig& config, const SumParams& sum, Plan& plan);
void plan_unweigh(const UnweighConfig& config, const UnweighParams& params, Plan& plan);

}  // namespace samebits::ops::moe
