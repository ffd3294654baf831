#include <cstddef>
#include <vector>

#include "ops/attention/plan.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::attention {
namespace {

TransposedV transposed_v_at(std::byte* workspace, const Problem& problem) {
  // Tiles lie at absolute positions, so a sequence that starts within one may reach into one more.
  const int lead = problem.sequences.kv_positions ? key_tile - 1 : 0;
  return {.data = reinterpret_cast<u8*>(workspace),
          .kv_heads = problem.kv_heads(),
          .tiles_per_head = ceil_div(lead + problem.sequences.kv_rows, key_tile)};
}

i64 transposed_tiles(const Problem& problem) {
  if (problem.sequences.kv_rows == 0) return 0;
  return i64{problem.batch()} * problem.kv_heads() * transposed_v_at(nullptr, problem).tiles_per_head;
}

/// Bulk copies are fastest from whole lines.
constexpr std::size_t transposed_alignment = 128;

TransposedV transpose_v(const runtime::Gpu& gpu, const Problem& problem, int head_dim, std::byte* workspace) {
  const TransposeConfig config = {head_dim};
  const auto address = reinterpret_cast<std::size_t>(workspace);
  const TransposeParams params = {
      .v = problem.v,
      .aligned = runtime::tma_can_address(problem.v),
      .sequences = problem.sequences,
      .out = transposed_v_at(workspace + (round_up(address, transposed_alignment) - address), problem)};
  gpu.launch(gpu.function(config), {.blocks = static_cast<int>(transposed_tiles(problem)), .threads = config.threads()},
             &params);
  return params.out;
}

bool is_empty(const View4& view) { return view.shape[0] == 0 || view.shape[1] == 0 || view.shape[2] == 0; }

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem) {
  const Config config = config_for(problem);
  const std::size_t for_v = config.fp8() ? transposed_tiles(problem) * config.v_bytes() + transposed_alignment
                                         : repack::workspace_bytes(problem.v);
  return repack::workspace_bytes(problem.q) + repack::workspace_bytes(problem.k) + for_v;
}

std::vector<Kernel> gpu_kernels(const Problem& problem) {
  const Config config = config_for(problem);
  std::vector<Kernel> kernels = {kernel_of(config)};
  repack::list_kernels(problem.q, kernels);
  repack::list_kernels(problem.k, kernels);
  if (config.fp8()) {
    kernels.push_back(kernel_of(TransposeConfig{config.head_dim}));
  } else {
    repack::list_kernels(problem.v, kernels);
  }
  return kernels;
}

void run_gpu(const Problem& problem, const AttentionTuning& tuning, const Execution& execution) {
  const runtime::Gpu gpu(problem.device.index, execution.stream);
  if (is_empty(problem.out)) {
    if (problem.amax != nullptr) gpu.zero_word(problem.amax);
    return;
  }
  const auto [config, schedule, launch] = plan(problem, tuning, gpu.traits().limited_to(execution.max_sms));
  const runtime::Function function = gpu.function(config);

  Params params = {};
  params.out_view = problem.out;
  params.lse = problem.lse;
  params.sequences = problem.sequences;
  params.schedule = schedule;
  params.sinks = problem.sinks;
  params.scale = problem.scale;
  params.out_scale = problem.out_scale;
  params.q_scale = static_cast<const float*>(problem.q_scale.data);
  params.k_scale = static_cast<const float*>(problem.k_scale.data);
  params.v_scale = static_cast<const float*>(problem.v_scale.data);
  params.out_scale_on_device = problem.out_scale_on_device;
  params.amax = problem.amax;

  const int pack = 1 << schedule.pack_log2;
  if (config.tma_store) params.out = token_map(gpu, problem.out, config.out_rows(), pack);
  if (!is_empty(problem.k)) {
    auto* workspace = static_cast<std::byte*>(execution.workspace.data);
    params.q = token_map(gpu, repack::addressable(gpu, problem.q, workspace), config.q_tile(), pack);
    params.k = token_map(gpu, repack::addressable(gpu, problem.k, workspace), config.k_tile(), 1, launch.cluster);
    if (config.fp8()) {
      params.transposed_v = transpose_v(gpu, problem, config.head_dim, workspace);
    } else {
      params.v = token_map(gpu, repack::addressable(gpu, problem.v, workspace), config.v_tile(), 1, launch.cluster);
    }
  }
  if (problem.amax != nullptr) gpu.zero_word(problem.amax);
  gpu.launch(function, launch, &params);
}

}  // namespace samebits::ops::attention
