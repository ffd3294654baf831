#include "runtime/gpu.h"

#include "samebits/text.h"
#include "ops/kernels.h"
#include "ops/moe/problem.h"

namespace samebits::ops::moe {

// Outside the anonymous namespace, for `Gpu::function` to find.
static Kernel kernel_of(const CountConfig& config) {
  return {.name = concat("moe_count_", config.ids),
          .header = "ops/moe/gpu/sort.cuh",
          .expression =
              concat("samebits::ops::moe::count<samebits::ops::moe::CountConfig{samebits::DType::", config.ids, "}>")};
}

static Kernel kernel_of(const SortConfig& config) {
  const std::string scales = config.scale_bytes > 0 ? concat("_scales", 8 * config.scale_bytes) : "";
  return {.name = concat("moe_sort_", config.ids, '_', 8 * config.data_bytes, "bit", scales),
          .header = "ops/moe/gpu/sort.cuh",
          .expression = concat("samebits::ops::moe::sort<samebits::ops::moe::SortConfig{samebits::DType::", config.ids,
                               ", ", int{config.data_bytes}, ", ", int{config.scale_bytes}, "}>")};
}

static Kernel kernel_of(const SumConfig& config) {
  return {.name = concat("moe_sum_", config.results, '_', config.out),
          .header = "ops/moe/gpu/sum.cuh",
          .expression = concat("samebits::ops::moe::sum<samebits::ops::moe::SumConfig{samebits::DType::",
                               config.results, ", samebits::DType::", config.out, "}>")};
}

namespace {

/// An SM holds one block of the sort. This spreads the tokens evenly over the fewest whole waves.
int tokens_per_block(const Pairs& pairs, int sms) {
  const int waves = ceil_div(pairs.tokens, sort_threads / pairs.top_k * sms);
  return ceil_div(pairs.tokens, waves * sms);
}

}  // namespace

void sort_gpu(const Problem& problem, const Execution& execution) {
  const runtime::Gpu gpu(problem.device().index, execution.stream);
  SortParams params = problem.sort;
  const Pairs& pairs = params.pairs;
  params.block_tokens = tokens_per_block(pairs, gpu.traits().limited_to(execution.max_sms).sms);
  if (pairs.chunks() > 1) {
    gpu.launch(gpu.function(CountConfig{problem.sort_config.ids}), {.blocks = pairs.chunks(), .threads = sort_threads},
               &params);
  }
  gpu.launch(gpu.function(problem.sort_config),
             {.blocks = ceil_div(pairs.tokens, params.block_tokens), .threads = sort_threads}, &params);
}

void sum_gpu(const Problem& problem, const Execution& execution) {
  const runtime::Gpu gpu(problem.device().index, execution.stream);
  const i64 blocks = ceil_div<i64>(i64{problem.sum.tokens} * problem.sum.strips(), sum_threads / 32);
  gpu.launch(gpu.function(problem.sum_config), {.blocks = static_cast<int>(blocks), .threads = sum_threads},
             &problem.sum);
}

std::vector<Kernel> gpu_kernels(const Problem& problem) {
  return {kernel_of(CountConfig{problem.sort_config.ids}), kernel_of(problem.sort_config),
          kernel_of(problem.sum_config)};
}

void add_representatives(std::vector<Kernel>& kernels) {
  using enum DType;
  kernels.push_back(kernel_of(CountConfig{DType::i64}));
  for (const SortConfig config : {SortConfig{DType::i64, 2, 0}, {i32, 1, 1}, {i32, 1, 4}})
    kernels.push_back(kernel_of(config));
  for (const SumConfig config : {SumConfig{bf16, bf16}, {f16, f32}}) kernels.push_back(kernel_of(config));
}

}  // namespace samebits::ops::moe
