#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "ops/gemm/sm90/choose.h"
#include "ops/gemm/sm100/plan.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::gemm {
namespace {

constexpr std::size_t queue_bytes = 16;

/// The elements of `b` or `up`, as the kernel loads them. An absent `up` is empty.
View4 loaded(const Problem& problem, const Matrices& matrices) {
  return reads_b_transposed(problem) ? transposed(matrices.elements) : matrices.elements;
}

/// One-byte scales that have to be copied, because they are not dense along K. Otherwise it is empty.
View4 strided_scales(const Problem& problem, const Matrices& matrices) {
  const BlockScales& scales = matrices.blocks;
  if (!scales_elements(scales.format) || scales.stride[3] == 1 || problem.k() <= block_length(scales.format)) return {};
  const i64* shape = matrices.elements.shape;
  return {const_cast<void*>(scales.data),
          DType::uint8,
          {shape[0], shape[1], shape[2], ceil_div<i64>(problem.k(), block_length(scales.format))},
          {scales.stride[0], scales.stride[1], scales.stride[2], scales.stride[3]}};
}

/// The maps for one operand's slices of `tile`: no box reaches past the last row. `end` stays unset if nothing needs
/// it.
void map_slices(const runtime::Gpu& gpu, const View4& view, core::TileShape tile, int sharers, int l2_fetch_bytes,
                TensorMap& map, TensorMap* end) {
  const i64 rows = view.shape[2];
  const int slice = tile.rows / sharers;
  const auto of_rows = [&](i64 count) {
    return gpu.tensor_map(view, {1, 1, static_cast<int>(count), tile.panel_columns()}, l2_fetch_bytes);
  };
  map = of_rows(std::min<i64>(slice, rows));
  if (end != nullptr && rows > slice && rows % slice != 0) *end = of_rows(rows % slice);
}

/// Whatever `repack` may have to copy.
std::array<View4, 6> inputs(const Problem& p) {
  return {p.a.elements,           loaded(p, p.b),         loaded(p, p.up),
          strided_scales(p, p.a), strided_scales(p, p.b), strided_scales(p, p.up)};
}

Plan plan_for(const runtime::Gpu& gpu, const Problem& problem, const GemmTuning& tuning, runtime::GpuTraits traits) {
  const Plan first = plan(problem, tuning, traits);
  if (first.schedule.preferred.shape.size() < 4) return first;
  // Only the driver knows, and only of a loaded kernel.
  traits.clusters_of_4 = gpu.resident_clusters(gpu.function(first.config), first.launch(first.schedule.preferred));
  return plan(problem, tuning, traits);
}

/// Weighing the choices takes longer than all the rest of a call's own work, and a model repeats a few shapes. So each
/// thread keeps its recent plans, in sets, lest two products that share a hash evict each other at every call.
const Plan& recent_plan(const runtime::Gpu& gpu, const Problem& problem, const GemmTuning& tuning, int max_sms) {
  struct Key {
    Config features;
    std::array<i64, 6> extents;
    std::array<int, 9> limits;  // the SMs are never 0, so an unused entry matches nothing
    bool operator==(const Key&) const = default;
  };
  using Entry = std::pair<Key, Plan>;
  thread_local std::array<std::array<Entry, 4>, 23> recent = {};

  const runtime::GpuTraits traits = gpu.traits().limited_to(max_sms);
  const Key key = {
      features_of(problem, tuning),
      {problem.out.shape[0], problem.out.shape[1], problem.groups.count, problem.m(), problem.n(), problem.k()},
      {traits.sms, problem.device.index, tuning.block_m, tuning.block_n, tuning.cluster_m, tuning.cluster_n,
       tuning.fallback_m, tuning.fallback_n, static_cast<int>(tuning.scheduler)}};
  auto& set = recent[static_cast<std::size_t>(problem.m() + 3 * problem.n() + 7 * problem.k()) % recent.size()];
  for (const Entry& entry : set) {
    if (entry.first == key) return entry.second;
  }
  const Entry fresh = {key, plan_for(gpu, problem, tuning, traits)};
  std::shift_right(set.begin(), set.end(), 1);
  set.front() = fresh;
  return set.front().second;
}

BlockScales dense_scales(const runtime::Gpu& gpu, const Problem& problem, const Matrices& matrices,
                         std::byte*& workspace) {
  const View4 strided = strided_scales(problem, matrices);
  if (strided.data == nullptr) return matrices.blocks;
  const View4 copy = repack::addressable(gpu, strided, workspace);
  return {.data = copy.data,
          .stride = {copy.stride[0], copy.stride[1], copy.stride[2], 1},
          .format = matrices.blocks.format};
}

/// All that no plan changes.
void set_operands(Params& params, const runtime::Gpu& gpu, const Problem& problem, std::byte*& workspace) {
  params.n = static_cast<int>(problem.n());
  params.k = static_cast<int>(problem.k());
  params.alpha = problem.alpha;
  params.out_view = problem.out;
  params.a_scales = problem.a.scales;
  params.a_blocks = dense_scales(gpu, problem, problem.a, workspace);
  params.b_columns = {problem.b.scales, dense_scales(gpu, problem, problem.b, workspace), problem.bias};
  params.up_columns = {problem.up.scales, dense_scales(gpu, problem, problem.up, workspace), problem.up_bias};
  params.activation = problem.activation;
  if (problem.residual) params.residual = *problem.residual;
  params.out_scales = problem.out_scales;
  params.groups = problem.groups;
}

void run_sm100(const runtime::Gpu& gpu, const Problem& problem, const GemmTuning& tuning, const Execution& execution) {
  const sm100::Plan plan = sm100::plan(problem, tuning, gpu.traits(), execution.max_sms);
  const sm100::Config& config = plan.config;
  const runtime::Function function = gpu.function(config);
  auto* workspace = static_cast<std::byte*>(execution.workspace.data);

  sm100::Params all = {.gemm = {}, .launch_control = plan.launch_control ? 1 : 0};
  Params& params = all.gemm;
  params.schedule = plan.schedule;
  params.k_blocks = plan.k_blocks;
  set_operands(params, gpu, problem, workspace);
  if (config.gemm.aligned) params.out = matrix_map(gpu, problem.out, config.epilogue().out_rows());
  if (plan.k_blocks > 0) {
    const auto map = [&](const View4& view, core::TileShape tile, sm100::Share share) {
      return matrix_map(gpu, repack::addressable(gpu, view, workspace), tile, share.slices);
    };
    const ClusterShape shape = plan.schedule.preferred.shape;
    const sm100::Share of_b = sm100::share_of_b(shape, shape, 0, config.paired());
    params.a = map(problem.a.elements, config.a_load(), sm100::share_of_a(shape, shape, 0));
    params.b = map(loaded(problem, problem.b), config.b_load(), of_b);
    if (config.gemm.gated()) params.up = map(loaded(problem, problem.up), config.b_load(), of_b);
  }
  gpu.launch(function, plan.launch(), &all);
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem, const GemmTuning& tuning) {
  const bool planned = tuning.scheduler == GemmScheduler::planned;
  std::size_t bytes = (planned ? problem.grouped() : tuning.scheduler == GemmScheduler::queue) ? queue_bytes : 0;
  for (const View4& view : inputs(problem)) bytes += repack::workspace_bytes(view);
  return bytes;
}

std::vector<Kernel> gpu_kernels(const Problem& problem, const GemmTuning& tuning, const runtime::Architecture& arch) {
  const Config features = features_of(problem, tuning);
  std::vector<Kernel> kernels;
  if (arch.has_tcgen05()) {
    for (const int pair_size : {1, 2}) {
      const Blocks possible = sm100::blocks(features, pair_size);
      for (const Block block : possible.span())
        kernels.push_back(kernel_of(sm100::config_of(features, block, pair_size)));
    }
  } else {
    const Blocks possible = blocks(features);
    for (const Block block : possible.span()) kernels.push_back(kernel_of(with_block(features, block)));
    if (features.queued) kernels.push_back(kernel_of(ClearQueue{}));
  }
  for (const View4& view : inputs(problem)) repack::list_kernels(view, kernels);
  return kernels;
}

void run_gpu(const Problem& problem, const GemmTuning& tuning, const Execution& execution, Groundwork groundwork) {
  const runtime::Gpu gpu(problem.device.index, execution.stream);
  if (gpu.traits().arch->has_tcgen05()) return run_sm100(gpu, problem, tuning, execution);
  const Plan& plan = recent_plan(gpu, problem, tuning, execution.max_sms);
  const Config& config = plan.config;
  const runtime::Function function = gpu.function(config);
  auto* workspace = static_cast<std::byte*>(execution.workspace.data);

  Params params = {};
  params.schedule = plan.schedule;
  params.k_blocks = plan.k_blocks;
  params.settled = groundwork.settled ? 1 : 0;
  params.early_stages = !config.queued || groundwork.settled ? plan.early_stages : 0;
  params.streams_b = plan.streams_b ? 1 : 0;
  set_operands(params, gpu, problem, workspace);
  if (config.aligned) params.out = matrix_map(gpu, problem.out, config.out_rows());
  const View4 a = repack::addressable(gpu, problem.a.elements, workspace);
  const View4 b = repack::addressable(gpu, loaded(problem, problem.b), workspace);
  const View4 up = repack::addressable(gpu, loaded(problem, problem.up), workspace);
  if (groundwork.queue != nullptr && tuning.scheduler != GemmScheduler::fixed) {
    params.queue = groundwork.queue;
  } else if (plan.uses_queue) {
    params.queue = reinterpret_cast<u32*>(workspace);
    gpu.launch(gpu.function(ClearQueue{}), {}, static_cast<const void*>(&params.queue));
  }

  // Each block loads a slice for its neighbours, so the boxes differ between the shapes.
  for (const Fleet* fleet : {&plan.schedule.preferred, &plan.schedule.fallback}) {
    if (fleet->clusters == 0) continue;
    if (params.k_blocks > 0) {
      const auto [m, n] = fleet->shape;
      const int fetch = plan.l2_fetch_bytes;
      map_slices(gpu, a, config.a_load(), n, fetch, params.a, config.grouped ? nullptr : &params.a_end);
      const auto map_b = [&](const View4& view, TensorMap& map, TensorMap& end) {
        if (config.b_transposed) {
          map = matrix_map(gpu, view, config.b_load(), m);
        } else {
          map_slices(gpu, view, config.b_load(), m, fetch, map, &end);
        }
      };
      map_b(b, params.b, params.b_end);
      if (config.gated()) map_b(up, params.up, params.up_end);
    }
    gpu.launch(function, plan.launch(*fleet), &params);
  }
}

}  // namespace samebits::ops::gemm
