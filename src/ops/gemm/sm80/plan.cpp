// The GEMM's portable back end.
#include <algorithm>
#include <utility>

#include "ops/gemm/sm80/choose.h"

namespace samebits::ops::gemm::sm80 {
namespace {

runtime::LaunchShape launch_of(const Config& config, int blocks) {
  return {.blocks = blocks, .threads = config.threads(), .shared_bytes = config.shared().bytes};
}

/// With a block for each tile, the GPU's own scheduler is the queue.
Schedule schedule_for(const Problem& problem, const Config& config, const Plan& plan) {
  const Choice choice(problem, config.gemm, {}, plan.traits().sms * resident_blocks(config, plan.arch()));
  const i64 wanted = problem.tuning.scheduler == GemmScheduler::fixed ? choice.workers : choice.items;
  return schedule_of(problem, choice, plan.blocks(wanted), {});
}

/// An axis of extent 1 may have any stride, but a copy past K must have an aligned address although it reads nothing.
View4 without_unused_strides(View4 view) {
  if (view.shape[2] <= 1) view.stride[2] = 0;
  return view;
}

template <bool Keeps>
void set_params(Params<Keeps>& params, const Problem& problem, const Config& config, Plan& plan) {
  params.schedule = schedule_for(problem, config, plan);
  // The main loop takes whole partial sums.
  const int k = round_up(static_cast<int>(problem.k()), config.promotes() ? promotion_k : 1);
  params.k_blocks = ceil_div(k, config.shared().a.block_k);
  const auto [a, b, up] = set_operands(params, problem, config.gemm, plan);
  params.loaded = {without_unused_strides(a), without_unused_strides(b), without_unused_strides(up)};
  if constexpr (Keeps) {
    for (int half = 0; problem.preactivation && half < problem.halves(); ++half) {
      params.kept[half].view = half_of(*problem.preactivation, half);
    }
  }
}

template <bool Keeps>
void launch(const Problem& problem, const Config& config, Plan& plan) {
  Params<Keeps> params = {};
  set_params(params, problem, config, plan);
  plan.launch(config, launch_of(config, params.schedule.preferred.clusters), params);
}

template <class Kernel>
void list_tiles(const gemm::Config& features, Plan& plan) {
  const Blocks tiles = blocks(features);
  for (const Block block : tiles.span()) plan.list(Kernel{with_block(features, block)});
}

void plan_gemm(const Problem& problem, Plan& plan) {
  const gemm::Config features = portable_features(problem, plan.arch());
  if (plan.lists()) list_tiles<Config>(features, plan);
  if (problem.empty()) return;
  const Config config = choose(problem, features, plan.traits());
  features.keeps ? launch<true>(problem, config, plan) : launch<false>(problem, config, plan);
}

void list_representatives(Plan& plan) {
  using enum DType;
  using enum Format;
  using enum ActivationKind;
  // The options are spread over the tiles that have the fewest registers to spare, with and without producer warps.
  constexpr std::pair<gemm::Config, Block> kernels[] = {
      {{.a = bf16, .b = bf16, .out = bf16, .activation = swiglu, .keeps = true}, {128, 256}},
      {{.a = f16,
        .b = f16,
        .out = f32,
        .b_transposed = true,
        .has_residual = true,
        .weight_gradient = WeightGradient::grouped},
       {128, 128}},
      {{.a = e4m3,
        .b = e5m2,
        .out = e4m3,
        .a_blocks = fp8_1x128,
        .b_blocks = fp8_1x128,
        .out_format = fp8_1x128,
        .grouped = true},
       {128, 128}},
      {{.a = bf16, .b = e2m1x2, .out = bf16, .b_blocks = mxfp4, .grouped = true}, {16, 32}},
      {{.a = e2m1x2,
        .b = e4m3,
        .out = e2m1x2,
        .a_blocks = nvfp4,
        .b_blocks = mxfp8,
        .out_format = nvfp4,
        .aligned = false,
        .row_scales = true},
       {64, 64}},
  };
  const auto complete = [&](gemm::Config features, Block block) {
    features.shared_kib = shared_kib_on(plan.arch());
    return with_block(features, block);
  };
  for (const auto& [features, block] : kernels) plan.list(Config{complete(features, block)});
  plan.list(MergedConfig{complete({bf16, bf16, bf16}, {16, 32})});
}

}  // namespace

bool plan_merged(std::span<const Problem> products, Plan& plan) {
  const gemm::Config features = portable_features(products[0], plan.arch());
  const auto is_alike = [&](const Problem& each) {
    return each.n() > 0 && portable_features(each, plan.arch()) == features;
  };
  if (features.keeps || !std::ranges::all_of(products, is_alike)) return false;
  if (plan.lists()) {
    list_tiles<MergedConfig>(features, plan);
    list_tiles<Config>(features, plan);
  }
  if (products[0].empty()) return true;

  const Problem all = stacked(products);
  if (all.n() > max_extent || all.tuning.scheduler == GemmScheduler::fixed) return false;
  const Config config = choose(all, features, plan.traits());
  i64 tiles = 0;
  for (const Problem& product : products) tiles += Choice(product, config.gemm, {}, 1).items;
  if (plan.blocks(tiles) < tiles) return false;

  MergedParams params = {};
  int blocks = 0;
  for (std::size_t i = 0; i < max_merged; ++i) {
    params.first_blocks[i] = blocks;
    if (i >= products.size()) continue;
    set_params(params.products[i], products[i], config, plan);
    ClusterSet& own = params.products[i].schedule.preferred;
    own.first = -blocks;  // so that its first block takes item 0
    blocks += own.clusters;
  }
  plan.launch(MergedConfig{config.gemm}, launch_of(config, blocks), params);
  return true;
}

constexpr Backend<Problem> backend = {Backend<Problem>::supports_all, plan_gemm, list_representatives};

}  // namespace samebits::ops::gemm::sm80
