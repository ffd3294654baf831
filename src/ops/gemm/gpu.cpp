#include <cstddef>
#include <vector>

#include "ops/gemm/plan.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::gemm {
namespace {

/// `b` as the kernel loads it.
View4 loaded_b(const Problem& problem) { return reads_b_transposed(problem) ? transposed(problem.b) : problem.b; }

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem) {
  return repack::workspace_bytes(problem.a) + repack::workspace_bytes(loaded_b(problem));
}

std::vector<Kernel> gpu_kernels(const Problem& problem) {
  std::vector<Kernel> kernels;
  for (const Block block : blocks(reads_b_transposed(problem)))
    kernels.push_back(kernel_of(config_for(problem, block)));
  repack::list_kernels(problem.a, kernels);
  repack::list_kernels(loaded_b(problem), kernels);
  return kernels;
}

void run_gpu(const Problem& problem, const GemmTuning& tuning, const Execution& execution) {
  const runtime::Gpu gpu(problem.device.index, execution.stream);
  const auto [config, schedule, launch] = plan(problem, tuning, gpu.traits().limited_to(execution.max_sms));
  const runtime::Function function = gpu.function(config);

  Params params = {};
  params.out_view = problem.out;
  params.schedule = schedule;
  params.k_blocks = ceil_div(static_cast<int>(problem.k()), config.block_k());
  params.alpha = problem.alpha;
  params.a_scale = problem.a_scale.data;
  params.b_scale = problem.b_scale.data;
  params.bias = problem.bias;
  if (config.tma_store) params.out = matrix_map(gpu, problem.out, config.out_rows());
  if (params.k_blocks > 0) {
    auto* workspace = static_cast<std::byte*>(execution.workspace.data);
    params.a = matrix_map(gpu, repack::addressable(gpu, problem.a, workspace), config.a_tile(), schedule.cluster_n);
    params.b =
        matrix_map(gpu, repack::addressable(gpu, loaded_b(problem), workspace), config.b_tile(), schedule.cluster_m);
  }
  gpu.launch(function, launch, &params);
}

}  // namespace samebits::ops::gemm
