#include <cstdlib>
#include <span>

#include "ops/scan/problem.h"

namespace samebits::ops::scan {
namespace {

Config config_of(const Problem& problem, Tiling tiling, const Plan& plan) {
  return {problem.arithmetic, tiling, problem.params.layout.along.stride[in_x] < 0, problem.keyed,
          plan.arch().portable()};
}

/// Tiles along an outer axis waste most of each sector, but a long row among few neighbours would waste most lanes.
bool goes_by_columns(const Problem& problem) {
  const Layout& layout = problem.params.layout;
  if (problem.keyed || problem.segmented || layout.rows == 1) return false;
  const bool outer = std::abs(layout.across[0].stride[in_out]) < std::abs(layout.along.stride[in_out]);
  return outer && layout.across[0].extent >= 4 && (layout.rows >= 8 || layout.length() <= bundle_length);
}

/// To keep a kernel to some of the SMs, its grid must have only one block for each.
int most_blocks(const Plan& plan) { return plan.traits().sms < plan.all_sms() ? plan.traits().sms : 1 << 30; }

/// Cutting rows into stretches reads `x` twice, so it pays only where whole rows would leave most SMs idle.
void plan_columns(const Problem& problem, Plan& plan) {
  constexpr int enough_bands = 48;
  constexpr int wanted_tasks = 256;
  const Layout& layout = problem.params.layout;
  ColumnsParams params = {.scan = problem.params,
                          .bundles = static_cast<int>(ceil_div<i64>(layout.length(), bundle_length))};
  while (params.team < inner_radix && i64{params.team} * run_length < layout.length()) params.team *= 2;
  params.bands = static_cast<u32>(ceil_div<i64>(layout.rows, columns_threads / params.team));
  const bool whole = params.bands >= enough_bands || params.bundles <= 2;
  params.stretch = whole ? params.bundles : ceil_div(params.bundles, wanted_tasks / static_cast<int>(params.bands));
  params.tasks = params.bands * ceil_div(params.bundles, params.stretch);

  const runtime::LaunchShape shape = {.blocks = static_cast<int>(lesser<i64>(params.tasks, most_blocks(plan))),
                                      .threads = columns_threads};
  if (params.tasks > params.bands) {
    params.totals = plan.take(params.bundles * layout.rows * size_of(accumulator_of(problem.arithmetic.out)));
    plan.launch(ColumnsConfig{problem.arithmetic, true}, shape, params);
  }
  plan.launch(ColumnsConfig{problem.arithmetic, false}, shape, params);
}

/// Rows of several tiles always get tile states, since the SMs decide whether they need them.
TileStates take_tile_states(const Problem& problem, Plan& plan) {
  const i64 length = problem.params.layout.length();
  if (!problem.segmented && length <= piece_length) return {};
  const int words = words_of(config_of(problem, Tiling::chained, plan).shared().value_size);
  const i64 boundaries = problem.segmented ? ceil_div<i64>(length, window_length) + 1 : 0;
  return {plan.take(TileStates(nullptr, problem.elements(), words).bytes(boundaries)), problem.elements(), words};
}

void plan_tiles(const Problem& problem, Plan& plan) {
  const int sms = plan.traits().sms;
  Params params = problem.params;
  const int in_clusters = plan.arch().portable() ? 0 : most_blocks(plan);
  const Tiling tiling = problem.segmented ? Tiling::segments : tiling_for(params.layout, in_clusters);
  const Config config = config_of(problem, tiling, plan);
  const TileStates states = take_tile_states(problem, plan);
  if (takes_tickets(tiling)) params.states = states;
  params.count_tiles(tiling, sms);
  runtime::LaunchShape shape = {.blocks = static_cast<int>(lesser<i64>(params.tiles, most_blocks(plan))),
                                .threads = block_threads,
                                .cluster = tiling == Tiling::cluster ? static_cast<int>(params.row_tiles) : 1,
                                .shared_bytes = config.shared().bytes()};
  if (takes_tickets(tiling)) {
    const int on_an_sm =
        lesser(config.shared().blocks_per_sm(), blocks_that_fit(shape.shared_bytes, plan.arch().shared_kib));
    shape.blocks = lesser(shape.blocks, sms * on_an_sm);
    plan.launch(PrepareConfig{problem.segmented}, {.blocks = params.prepare_blocks, .threads = prepare_threads},
                params);
  }
  plan.launch(config, shape, params);
}

/// The kernels for any shape.
void list_variants(const Problem& problem, Plan& plan) {
  plan.list(PrepareConfig{problem.segmented});
  for (const Tiling tiling : {Tiling::packed, Tiling::cluster, Tiling::chained, Tiling::segments}) {
    if (tiling == Tiling::cluster && plan.arch().portable()) continue;
    if (problem.segmented == (tiling == Tiling::segments)) plan.list(config_of(problem, tiling, plan));
  }
  if (problem.keyed || problem.segmented) return;
  for (const bool totals : {false, true}) plan.list(ColumnsConfig{problem.arithmetic, totals});
}

}  // namespace

void gpu::plan(const Problem& problem, Plan& plan) {
  if (plan.lists()) list_variants(problem, plan);
  if (problem.elements() == 0) return;
  goes_by_columns(problem) ? plan_columns(problem, plan) : plan_tiles(problem, plan);
}

void list_representatives(Plan& plan) {
  using D = DType;
  constexpr Arithmetic sum = {D::f32, D::f32, ScanOp::sum};
  constexpr Config bulk[] = {
      {sum, Tiling::chained},
      {sum, Tiling::packed},
      {sum, Tiling::segments},
      {{D::bf16, D::f16, ScanOp::logsumexp}, Tiling::cluster, true},
      {{D::f64, D::f64, ScanOp::prod}, Tiling::chained},
      {{D::uint8, D::i32, ScanOp::max}, Tiling::chained, false, true},
  };
  // The last has the largest layout in shared memory.
  constexpr Config portable[] = {
      {sum, Tiling::segments, false, false, true},
      {{D::f32, D::f64, ScanOp::prod}, Tiling::packed, true, false, true},
      {{D::int16, D::i64, ScanOp::max}, Tiling::chained, false, true, true},
  };
  using Configs = std::span<const Config>;
  for (const Config& config : plan.arch().portable() ? Configs(portable) : Configs(bulk)) plan.list(config);
  for (const bool totals : {false, true}) plan.list(ColumnsConfig{sum, totals});
  for (const bool segments : {false, true}) plan.list(PrepareConfig{segments});
}

}  // namespace samebits::ops::scan
