#include <bit>
#include <cstddef>
#include <utility>
#include <vector>

#include "ops/attention/plan.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::attention {
namespace {

bool is_empty(const View4& view) { return view.shape[0] == 0 || view.shape[1] == 0 || view.shape[2] == 0; }

bool transposes_v(const Config& config) { return config.fp8() && !config.paged; }

/// Lays out the workspace, but for the operands' aligned copies, which follow it. From null, it only measures.
class Scratch {
 public:
  Scratch(const Problem& problem, const Route& route, void* workspace)
      : begin_(reinterpret_cast<std::size_t>(workspace)), end_(round_up(begin_, line)) {
    const Config& config = route.config;
    const Sequences& sequences = problem.sequences;
    if (transposes_v(config) && sequences.kv_rows > 0) {
      // Tiles lie at absolute positions, so a sequence that starts within one may reach into one more.
      const int tiles = ceil_div(sequences.kv_rows + (sequences.kv_positions ? key_tile - 1 : 0), key_tile);
      transposed_tiles = i64{sequences.count} * problem.kv_heads() * tiles;
      transposed_v = {take<u8>(transposed_tiles * key_tile * config.v_dim), problem.kv_heads(), tiles};
    }
    if (route.queued) {
      queue = {take<unsigned long long>(1), take<Entry>(sequences.count_with_padding()),
               take<Queue::Sums>(sequences.count_with_padding() + 1)};
    }
    slots.v_dim = config.v_dim;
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

/// Tells the kernel where its inputs are, and first copies those that it can't read as they lie.
void prepare_inputs(const runtime::Gpu& gpu, const Problem& problem, const Route& route, const Plan& plan,
                    const Scratch& scratch, Params& params) {
  const Config& config = plan.config;
  const int slices = config.paged ? key_tile / Config::box_rows : plan.launch.cluster;
  const Heads& heads = route.heads;
  std::byte* rest = scratch.rest();
  const View4 q = repack::addressable(gpu, problem.q, rest);
  params.q = token_map(gpu, q, config.q_tile(), 1 << heads.exact_log2);
  if (route.queued && heads.padded_log2 != heads.exact_log2) {
    params.q_padded = token_map(gpu, q, config.q_tile(), 1 << heads.padded_log2);
  }

  if (is_empty(problem.k)) return;  // a pool with no page
  params.k_view = repack::addressable(gpu, problem.k, rest);
  params.k = token_map(gpu, params.k_view, config.stored_k(), 1, slices);
  if (transposes_v(config)) {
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

void launch_planner(const runtime::Gpu& gpu, const Route& route, const Params& params, int workers, bool peel_eagerly) {
  const QueueConfig config;
  const QueueParams arguments = {
      .planner = {params.sequences, route.heads, 1.0F / static_cast<float>(workers), route.slots, peel_eagerly},
      .queue = params.queue};
  gpu.launch(gpu.function(config), {.threads = config.threads}, &arguments);
}

CombineConfig combine_config(const Config& config) { return {config.out, config.fp8(), config.v_dim}; }

void launch_combine(const runtime::Gpu& gpu, const Route& route, const Params& params, int sms) {
  const View4& out = params.results.out;
  const i64 tasks =
      out.shape[0] * out.shape[1] * out.shape[2] * ceil_div(params.slots.v_dim, CombineConfig::warp_columns);
  const CombineParams arguments = {params.sequences, route.heads, params.queue, params.slots.data, params.results};
  gpu.launch(gpu.function(combine_config(route.config)),
             {.blocks = static_cast<int>(lesser<i64>(ceil_div<i64>(tasks * core::warp_threads, CombineConfig::threads),
                                                     i64{CombineConfig::blocks_per_sm} * sms)),
              .threads = CombineConfig::threads},
             &arguments);
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem, const AttentionTuning& tuning) {
  if (is_empty(problem.out)) return 0;
  const Route way = route(problem, tuning);
  return Scratch(problem, way, nullptr).bytes() + repack::workspace_bytes(problem.q) +
         repack::workspace_bytes(problem.k) + (transposes_v(way.config) ? 0 : repack::workspace_bytes(problem.v));
}

std::vector<Kernel> gpu_kernels(const Problem& problem, const runtime::Architecture& arch) {
  runtime::require_wgmma(arch, "attention");
  const Config queued = config_for(problem, true);
  std::vector<Kernel> kernels = {kernel_of(queued), kernel_of(QueueConfig{}), kernel_of(combine_config(queued))};
  if (!problem.sequences.q_offsets && !problem.sequences.kv_offsets) {
    Config dense = config_for(problem, false);
    if (transposes_v(dense))
      kernels.insert(kernels.begin(), {kernel_of(dense), kernel_of(TransposeConfig{dense.v_dim})});
    dense.consumers = 3;
    if (has_room_for_three(dense)) kernels.push_back(kernel_of(dense));
  }
  for (const View4& view : {problem.q, problem.k, problem.v}) repack::list_kernels(view, kernels);
  return kernels;
}

void run_gpu(const Problem& problem, const AttentionTuning& tuning, const Execution& execution) {
  const runtime::Gpu gpu(problem.device.index, execution.stream);
  if (is_empty(problem.out)) {
    if (problem.amax != nullptr) gpu.zero_word(problem.amax);
    return;
  }
  const runtime::GpuTraits traits = gpu.traits().limited_to(execution.max_sms);
  runtime::require_wgmma(*traits.arch, "attention");
  const Route way = route(problem, tuning);
  const Plan chosen = plan(problem, way, tuning, traits);
  const runtime::Function function = gpu.function(chosen.config);
  const Scratch scratch(problem, way, execution.workspace.data);

  Params params = {};
  params.pages = problem.pages;
  params.transposed_v = scratch.transposed_v;
  params.sequences = problem.sequences;
  params.heads = way.heads;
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
  if (params.tma_store) params.out = token_map(gpu, problem.out, way.config.out_rows(), 1 << way.heads.exact_log2);

  if (problem.sequences.kv_rows > 0) prepare_inputs(gpu, problem, way, chosen, scratch, params);
  if (problem.amax != nullptr) gpu.zero_word(problem.amax);
  if (way.queued) launch_planner(gpu, way, params, chosen.launch.blocks, tuning.split == 2);
  gpu.launch(function, chosen.launch, &params);
  if (way.slots > 0) launch_combine(gpu, way, params, traits.sms);
}

}  // namespace samebits::ops::attention
