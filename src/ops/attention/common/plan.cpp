#include <bit>
#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include "ops/attention/common/plan.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::attention {
namespace {

bool is_empty(const View4& view) { return view.shape[0] == 0 || view.shape[1] == 0 || view.shape[2] == 0; }

/// Lays out the workspace, but for the operands' aligned copies, which follow it. From null, it only measures.
class Scratch {
 public:
  Scratch(const Problem& problem, const Route& route, bool transposes_v, void* workspace)
      : begin_(reinterpret_cast<std::size_t>(workspace)), end_(round_up(begin_, line)) {
    const Config& config = route.config;
    const Sequences& sequences = problem.sequences;
    if (transposes_v && sequences.kv_rows > 0) {
      // Tiles lie at absolute positions, so a sequence that starts within one may reach into one more.
      const int tiles = ceil_div(sequences.kv_rows + (sequences.kv_positions ? key_tile - 1 : 0), key_tile);
      transposed_tiles = i64{sequences.count} * problem.kv_heads() * tiles;
      transposed_v = {take<u8>(transposed_tiles * key_tile * config.v_dim), problem.kv_heads(), tiles};
    }
    if (route.has_planner) {
      queue = {take<unsigned long long>(1), take<Entry>(sequences.count_with_padding()),
               take<Queue::Sums>(sequences.count_with_padding() + 1)};
    }
    slots.v_dim = config.v_dim;
    slots.count = route.slots;
    slots.data = take<float>(i64{route.slots} * slots.floats());
    if (route.folds_away)
      fold = take<float>(i64{route.max_blocks} * config.consumer_warps() * config.warp_fold_bytes() / 4);
  }

  /// Enough for any alignment of the workspace.
  [[nodiscard]] std::size_t bytes() const { return used() ? end_ - round_up(begin_, line) + line : 0; }
  [[nodiscard]] std::byte* rest() const { return pointer<std::byte>(used() ? end_ : begin_); }

  i64 transposed_tiles = 0;
  TransposedV transposed_v;
  Queue queue;
  Slots slots;
  float* fold = nullptr;

 private:
  static constexpr std::size_t line = 128;

  [[nodiscard]] bool used() const { return end_ > round_up(begin_, line); }

  template <class T>
  static T* pointer(std::size_t address) {
    return std::bit_cast<T*>(address);
  }

  template <class T>
  T* take(i64 count) {
    return pointer<T>(std::exchange(end_, round_up(end_ + count * sizeof(T), line)));
  }

  std::size_t begin_;
  std::size_t end_;
};

/// Blackwell reads an MXFP8 q and k themselves. The room for their BF16 copies is more than it needs to align them.
BlockScaled as_stored(const Problem& problem) {
  return problem.block_scaled.value_or(BlockScaled{problem.q, problem.k, {}});
}

void map_queries(const runtime::Gpu& gpu, const View4& q, const Route& route, core::TileShape tile, Params& params) {
  const Heads& heads = route.heads;
  params.q = token_map(gpu, q, tile, 1 << heads.exact_log2, params.grid.mirrored_runs > 0 ? 2 : 1);
  if (route.queued && heads.padded_log2 != heads.exact_log2) {
    params.q_padded = token_map(gpu, q, tile, 1 << heads.padded_log2);
  }
}

/// Tells the kernel where its inputs are, and first copies those that it can't read as they lie.
void prepare_inputs(const runtime::Gpu& gpu, const Problem& problem, const Route& route, const Plan& plan,
                    const Scratch& scratch, Params& params) {
  const Config& config = plan.config;
  const int slices = config.paged ? key_tile / Config::box_rows : plan.launch.cluster;
  std::byte* rest = scratch.rest();
  params.early_tiles = is_empty(problem.k) ? 0 : plan.early_tiles;
  map_queries(gpu, repack::addressable(gpu, problem.q, rest), route, config.q_tile(), params);

  if (is_empty(problem.k)) return;  // a pool with no page
  params.k_view = repack::addressable(gpu, problem.k, rest);
  params.k = token_map(gpu, params.k_view, config.stored_k(), 1, slices);
  if (config.transposes_v()) {
    const TransposeConfig transpose = {config.v_dim};
    const TransposeParams arguments = {.v = problem.v,
                                       .aligned = runtime::tma_can_address(problem.v),
                                       .sequences = problem.sequences,
                                       .out = scratch.transposed_v};
    gpu.launch(gpu.function(transpose),
               {.blocks = static_cast<int>(scratch.transposed_tiles), .threads = transpose.threads()}, &arguments);
    return;
  }
  params.v_view = repack::addressable(gpu, problem.v, rest);
  params.v = token_map(gpu, params.v_view, config.stored_v(), 1, slices);
}

void prepare_inputs(const runtime::Gpu& gpu, const Problem& problem, const Route& route, const Sm100Plan& plan,
                    const Scratch& scratch, Params& params) {
  std::byte* rest = scratch.rest();
  const BlockScaled stored = as_stored(problem);
  params.block_scales = stored.scales;
  map_queries(gpu, repack::addressable(gpu, stored.q, rest), route, plan.config.q_tile(), params);
  if (is_empty(problem.k)) return;
  params.k_view = repack::addressable(gpu, stored.k, rest);
  params.k = token_map(gpu, params.k_view, plan.config.k_stage(), 1);
  params.v = token_map(gpu, repack::addressable(gpu, problem.v, rest), plan.config.v_stage(), 1);
}

void launch_planner(const runtime::Gpu& gpu, const Route& route, const Params& params, int workers, bool peel_eagerly) {
  const QueueConfig config;
  const QueueParams arguments = {
      .planner = {params.sequences, params.heads, 1.0F / static_cast<float>(workers), route.slots, peel_eagerly},
      .queue = params.queue};
  gpu.launch(gpu.function(config), {.threads = config.threads}, &arguments);
}

CombineConfig combine_config(const Config& config) { return {config.out, config.fp8(), config.v_dim}; }

void launch_combine(const runtime::Gpu& gpu, const Route& route, const Params& params, int sms) {
  const View4& out = params.results.out;
  const i64 tasks =
      out.shape[0] * out.shape[1] * out.shape[2] * ceil_div(params.slots.v_dim, CombineConfig::warp_columns);
  const CombineParams arguments = {params.sequences, params.heads, params.queue, params.slots, params.results};
  gpu.launch(gpu.function(combine_config(route.config)),
             {.blocks = static_cast<int>(lesser<i64>(ceil_div<i64>(tasks * core::warp_threads, CombineConfig::threads),
                                                     i64{CombineConfig::blocks_per_sm} * sms)),
              .threads = CombineConfig::threads},
             &arguments);
}

/// Those that only a dense batch runs.
void list_dense_kernels(const Problem& problem, std::vector<Kernel>& kernels) {
  Config dense = config_for(problem, false);
  if (dense.transposes_v())
    kernels.insert(kernels.begin(), {kernel_of(dense), kernel_of(TransposeConfig{dense.v_dim})});
  dense.consumers = 3;
  if (has_room_for_three(dense)) kernels.push_back(kernel_of(dense));
}

template <class AnyPlan>
void launch_all(const runtime::Gpu& gpu, const Problem& problem, const AttentionTuning& tuning, const Route& way,
                const AnyPlan& chosen, void* workspace, int sms) {
  const runtime::Function function = gpu.function(chosen.config);
  const Scratch scratch(problem, way, chosen.config.transposes_v(), workspace);

  Params params = {};
  params.pages = problem.pages;
  if constexpr (std::is_same_v<AnyPlan, Plan>) params.loader_warps = chosen.loader_warps;
  params.transposed_v = scratch.transposed_v;
  params.sequences = problem.sequences;
  params.heads = way.heads;
  if (way.queued) params.heads.rows_log2 = std::countr_zero<u32>(chosen.config.q_tile().rows);
  params.grid = chosen.grid;
  params.queue = scratch.queue;
  params.slots = scratch.slots;
  params.fold = scratch.fold;
  params.scale = problem.scale;
  params.softcap = problem.softcap;
  params.q_scale = problem.q_scale;
  params.k_scale = problem.k_scale;
  params.results = {.out = problem.out,
                    .lse = problem.lse,
                    .sinks = problem.sinks,
                    .v_scale = problem.v_scale,
                    .out_scale = problem.out_scale,
                    .out_scale_on_device = problem.out_scale_on_device,
                    .amax = problem.amax};
  params.tma_store = tma_can_store(problem.out);
  if (std::is_same_v<AnyPlan, Plan> && params.tma_store) {  // Blackwell's threads store their own rows
    params.out = token_map(gpu, problem.out, way.config.out_rows(), 1 << way.heads.exact_log2);
  }

  if (problem.sequences.kv_rows > 0) prepare_inputs(gpu, problem, way, chosen, scratch, params);
  if (problem.amax != nullptr) gpu.zero_word(problem.amax);
  if (way.has_planner) launch_planner(gpu, way, params, lesser(chosen.launch.blocks, sms), tuning.split == 2);
  gpu.launch(function, chosen.launch, &params);
  if (way.slots > 0) launch_combine(gpu, way, params, sms);
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem, const AttentionTuning& tuning) {
  if (is_empty(problem.out)) return 0;
  const Route way = route(problem, tuning);
  return Scratch(problem, way, way.config.transposes_v(), nullptr).bytes() + repack::workspace_bytes(problem.q) +
         repack::workspace_bytes(problem.k) + (way.config.transposes_v() ? 0 : repack::workspace_bytes(problem.v));
}

std::vector<Kernel> gpu_kernels(const Problem& problem, const runtime::Architecture& arch) {
  const Config queued = config_for(problem, true);
  std::vector<Kernel> kernels = {kernel_of(queued), kernel_of(QueueConfig{}), kernel_of(combine_config(queued))};
  if (arch.has_tcgen05()) {
    kernels.front() = kernel_of(sm100_config_for(problem, arch));
    for (const View4& view : {as_stored(problem).q, as_stored(problem).k}) repack::list_kernels(view, kernels);
  } else {
    Config decoding = queued;
    decoding.consumers = 1;
    kernels.push_back(kernel_of(decoding));
    if (!problem.sequences.q_offsets && !problem.sequences.kv_offsets) list_dense_kernels(problem, kernels);
  }
  for (const View4& view : {problem.q, problem.k, problem.v}) repack::list_kernels(view, kernels);
  return kernels;
}

const runtime::Architecture& checked_architecture(const Problem& problem, const Execution& execution) {
  const runtime::Architecture& arch = *runtime::Gpu(problem.device.index, execution.stream).traits().arch;
  if (arch.has_tcgen05()) sm100_config_for(problem, arch);
  return arch;
}

void run_gpu(const Problem& problem, const AttentionTuning& tuning, const Execution& execution) {
  const runtime::Gpu gpu(problem.device.index, execution.stream);
  if (is_empty(problem.out)) {
    if (problem.amax != nullptr) gpu.zero_word(problem.amax);
    return;
  }
  const runtime::GpuTraits traits = gpu.traits().limited_to(execution.max_sms);
  const Route way = route(problem, tuning);
  void* workspace = execution.workspace.data;
  if (traits.arch->has_tcgen05()) {
    launch_all(gpu, problem, tuning, way, sm100_plan(problem, way, traits), workspace, traits.sms);
  } else {
    Plan chosen = plan(problem, way, tuning, traits);
    // Two blocks share an SM only if no SM is left empty.
    if (traits.sms < gpu.traits().sms) chosen.launch.blocks = lesser(chosen.launch.blocks, traits.sms);
    launch_all(gpu, problem, tuning, way, chosen, workspace, traits.sms);
  }
}

}  // namespace samebits::ops::attention
