#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "ops/gemm/plan.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::gemm {
namespace {

/// `b` or `up`, as the kernel loads it. An absent `up` is empty.
View4 loaded(const Problem& problem, const View4& view) {
  return reads_b_transposed(problem) ? transposed(view) : view;
}

/// Weighing the choices takes a fifth of a call's host time, and a model repeats a few shapes. So each thread keeps its
/// recent plans.
const Plan& recent_plan(const Problem& problem, const GemmTuning& tuning, const runtime::GpuTraits& gpu) {
  struct Key {
    Config features;
    std::array<i64, 5> extents;
    std::array<int, 5> limits;  // the SMs are never 0, so an unused entry matches nothing
    bool operator==(const Key&) const = default;
  };
  thread_local std::array<std::pair<Key, Plan>, 61> recent = {};

  const Key key = {features_of(problem),
                   {problem.out.shape[0], problem.out.shape[1], problem.m(), problem.n(), problem.k()},
                   {gpu.sms, tuning.block_m, tuning.block_n, tuning.cluster_m, tuning.cluster_n}};
  auto& entry = recent[static_cast<std::size_t>(problem.m() + 3 * problem.n() + 7 * problem.k()) % recent.size()];
  if (entry.first != key) entry = {key, plan(problem, tuning, gpu)};
  return entry.second;
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem) {
  return repack::workspace_bytes(problem.a) + repack::workspace_bytes(loaded(problem, problem.b)) +
         repack::workspace_bytes(loaded(problem, problem.up));
}

std::vector<Kernel> gpu_kernels(const Problem& problem) {
  const Config features = features_of(problem);
  const Blocks possible = blocks(features);
  std::vector<Kernel> kernels;
  for (const Block block : possible.span()) kernels.push_back(kernel_of(with_block(features, block)));
  for (const View4& view : {problem.a, loaded(problem, problem.b), loaded(problem, problem.up)}) {
    repack::list_kernels(view, kernels);
  }
  return kernels;
}

void run_gpu(const Problem& problem, const GemmTuning& tuning, const Execution& execution) {
  const runtime::Gpu gpu(problem.device.index, execution.stream);
  const auto [config, schedule, a_rows, launch] =
      recent_plan(problem, tuning, gpu.traits().limited_to(execution.max_sms));
  const runtime::Function function = gpu.function(config);

  Params params = {};
  params.out_view = problem.out;
  params.schedule = schedule;
  params.k_blocks = ceil_div(static_cast<int>(problem.k()), config.block_k());
  params.alpha = problem.alpha;
  params.a_scale = problem.a_scale;
  params.b_scale = problem.b_scale;
  params.bias = problem.bias;
  params.a_rows = a_rows;
  params.activation = problem.activation;
  params.up_scale = problem.up_scale;
  params.up_bias = problem.up_bias;
  if (problem.residual) params.residual = *problem.residual;
  if (config.aligned) params.out = matrix_map(gpu, problem.out, config.out_rows());
  if (params.k_blocks > 0) {
    auto* workspace = static_cast<std::byte*>(execution.workspace.data);
    const auto map = [&](const View4& view, core::TileShape tile, int sharers) {
      return matrix_map(gpu, repack::addressable(gpu, view, workspace), tile, sharers);
    };
    params.a = map(problem.a, {config.a, a_rows, config.block_k()}, schedule.cluster_n);
    params.b = map(loaded(problem, problem.b), config.b_load(), schedule.cluster_m);
    if (config.gated()) params.up = map(loaded(problem, problem.up), config.b_load(), schedule.cluster_m);
  }
  gpu.launch(function, launch, &params);
}

}  // namespace samebits::ops::gemm
