#include "ops/gemm/sm100/plan.h"

#include <algorithm>

#include "ops/gemm/sm100/variants.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::gemm::sm100 {
namespace {

/// Keeps the grid within its limit. Each cluster then has several items.
constexpr i64 max_clusters = 1 << 28;

int pair_size_of(ClusterShape cluster) { return cluster.m > 1 ? 2 : 1; }

/// Prefers a CTA pair, unless its second block would mostly have no rows.
ClusterShape preferred_shape(const Problem& p, const GemmTuning& tuning, int sms) {
  const Block wanted = {tuning.cluster_m, tuning.cluster_n};
  if (!given(wanted)) return {sms > 1 && p.m() > i64{block_m} * std::max(p.groups.count, 1) ? 2 : 1, 1};
  const Block shape = only(all_clusters, wanted, "cluster").front();
  check_cluster_fits(shape, sms);
  return {shape.m, shape.n};
}

ClusterShape fallback_shape(ClusterShape preferred, const GemmTuning& tuning) {
  const ClusterShape fallback = asked_fallback(tuning).value_or(preferred);
  if (pair_size_of(fallback) != pair_size_of(preferred)) {
    refuse("tuning has clusters of ", text_of({preferred.m, preferred.n}), " and a fallback of ",
           text_of({fallback.m, fallback.n}),
           "; on this GPU two blocks along M share each product, so fallback_m must be even too");
  }
  return fallback;
}

/// The widest tile that leaves no SM without one, or else the narrowest.
Choice choose(const Problem& p, const gemm::Config& features, ClusterShape cluster, int resident) {
  const GemmTuning& tuning = p.tuning;
  const Blocks possible = blocks(features, pair_size_of(cluster));
  const Block wanted = {tuning.block_m, tuning.block_n};
  const auto tiles = given(wanted) ? only(possible.span(), wanted, "block") : possible.span();
  const auto choice = [&](Block block) { return Choice(p, with_block(features, block), cluster, resident); };
  const auto fills = [&](Block block) { return choice(block).items >= resident && block.n < 2 * p.n(); };
  const auto found = std::ranges::find_if(tiles, fills);
  return choice(found != tiles.end() ? *found : tiles.back());
}

void list_tiles(const gemm::Config& features, Plan& plan) {
  for (const int pair_size : {1, 2}) {
    const Blocks tiles = blocks(features, pair_size);
    for (const Block block : tiles.span()) plan.list(fitted_to(plan.arch(), config_of(features, block, pair_size)));
  }
}

void plan_gemm(const Problem& problem, Plan& plan) {
  if (plan.lists()) list_tiles(features_of(problem, plan.arch()), plan);
  if (problem.empty()) return;

  const Tactic tactic = choose_tactic(problem, plan);
  const Config& config = tactic.config;
  Params all = {.gemm = {}, .launch_control = tactic.launch_control ? 1 : 0};
  gemm::Params& params = all.gemm;
  params.schedule = tactic.schedule;
  params.k_blocks = tactic.k_blocks;
  const Loaded loaded = set_operands(params, problem, config.gemm, plan);
  if (config.gemm.aligned) params.out = matrix_map(plan, problem.out, config.epilogue().out_rows());
  if (tactic.k_blocks > 0) {
    const ClusterShape shape = tactic.schedule.preferred.shape;
    const int b_slices = share_of_b(shape, shape, 0, config.paired()).slices;
    params.a = matrix_map(plan, loaded.a, config.a_load(), share_of_a(shape, shape, 0).slices);
    params.b = matrix_map(plan, loaded.b, config.b_load(), b_slices);
    if (config.gemm.gated()) params.up = matrix_map(plan, loaded.up, config.b_load(), b_slices);
  }
  plan.launch(config, tactic.launch(), all);
}

Backend<Problem>::Support supports(const Problem& problem, const Architecture& /*arch*/) {
  if (problem.groups.cut_k) return {"the gradient of a grouped product's weights"};
  return {problem.preactivation ? "a product that keeps its pre-activation" : ""};
}

void list_representatives(Plan& plan) {
  for (const Config& config : variants) plan.list(fitted_to(plan.arch(), config));
}

}  // namespace

constexpr Backend<Problem> backend = {supports, plan_gemm, list_representatives};

Config config_of(const gemm::Config& features, Block block, int pair_size) {
  Config config = {.gemm = with_block(features, block), .pair_size = static_cast<u8>(pair_size)};
  config.gemm.queued = false;  // one kernel has both schedulers
  return config;
}

Blocks blocks(const gemm::Config& features, int pair_size) {
  Blocks result;
  for (const int n : {256, 128, 64}) {
    const Config c = config_of(features, {block_m, n}, pair_size);
    // Transform warps take registers from the epilogue warps, and the MMA's scales come in tiles of 128 rows.
    if ((c.transforms() && n > 128) || (c.block_scaled() && n != core::scale_tile_rows)) continue;
    // A transposed b comes in panels of 64 columns, and a warp must hold whole blocks of a quantized output.
    if (features.b_transposed && c.b_load().columns < 64) continue;
    if (c.gemm.out_columns() < block_length(features.out_format)) continue;
    // An epilogue that makes FP4 of 256 columns spills.
    if (is_fp4(features.out_format) && c.gemm.out_columns() > 128) continue;
    result.all[result.count++] = {block_m, n};
  }
  return result;
}

Tactic choose_tactic(const Problem& problem, const Plan& plan) {
  const GemmTuning& tuning = problem.tuning;
  const int sms = plan.traits().sms;
  const ClusterShape cluster = preferred_shape(problem, tuning, sms);
  const ClusterShape fallback = fallback_shape(cluster, tuning);
  const int resident = sms / cluster.size();
  const Choice choice = choose(problem, features_of(problem, plan.arch()), cluster, resident);
  // Under launch control the grid has a cluster for every item, so it can't be held to some of the SMs.
  const bool wanted =
      tuning.scheduler == GemmScheduler::planned ? choice.items > resident : tuning.scheduler == GemmScheduler::queue;
  const bool launch_control = wanted && plan.arch().launch_control && sms == plan.all_sms();
  const int clusters = launch_control ? static_cast<int>(std::min(choice.items, max_clusters)) : choice.workers;
  const Config config =
      fitted_to(plan.arch(), config_of(choice.config, {block_m, choice.config.block_n}, pair_size_of(cluster)));
  return {.config = config,
          .schedule = schedule_of(problem, choice, clusters, {.shape = fallback, .parts = {}}),
          .k_blocks = ceil_div(static_cast<int>(problem.k()), config.block_k()),
          .launch_control = launch_control};
}

}  // namespace samebits::ops::gemm::sm100
