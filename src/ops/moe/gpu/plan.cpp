#include "ops/moe/problem.h"

namespace samebits::ops::moe {

void gpu::plan_sort(const Problem& problem, Plan& plan) {
  const CountConfig count = {problem.sort_config.ids};
  plan.list(count);
  plan.list(problem.sort_config);
  SortParams params = problem.sort;
  const Pairs& pairs = params.pairs;
  if (pairs.count() == 0) return;

  // An SM holds one block of the sort. This spreads the tokens evenly over the fewest whole waves.
  const int sms = plan.traits().sms;
  const int waves = ceil_div(pairs.tokens, sort_threads / pairs.top_k * sms);
  params.block_tokens = ceil_div(pairs.tokens, waves * sms);
  if (pairs.chunks() > 1) plan.launch(count, {.blocks = pairs.chunks(), .threads = sort_threads}, params);
  plan.launch(problem.sort_config, {.blocks = ceil_div(pairs.tokens, params.block_tokens), .threads = sort_threads},
              params);
}

void gpu::plan_sum(const SumConfig& config, const SumParams& sum, Plan& plan) {
  const i64 blocks = ceil_div<i64>(i64{sum.tokens} * sum.strips(), sum_threads / 32);
  plan.launch(config, {.blocks = static_cast<int>(blocks), .threads = sum_threads}, sum);
}

void list_representatives(Plan& plan) {
  using enum DType;
  plan.list(CountConfig{DType::i64});
  for (const SortConfig config : {SortConfig{DType::i64, 2, 0}, {i32, 1, 1}, {i32, 1, 4}}) plan.list(config);
  for (const SumConfig config : {SumConfig{bf16, bf16}, {f16, f32}}) plan.list(config);
}

}  // namespace samebits::ops::moe
