#include "ops/gemm/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>

#include "common/fail.h"
#include "ops/tma_views.h"

namespace samebits::ops::gemm {
namespace {

constexpr std::array<Block, 7> all_blocks = {
    {{128, 256}, {128, 192}, {128, 128}, {128, 64}, {64, 128}, {64, 64}, {64, 32}}};
constexpr std::array<Block, 3> all_clusters = {{{1, 1}, {2, 1}, {1, 2}}};

i64 b_rows(const Problem& p) { return is_gated(p.activation.kind) ? 2 * p.n() : p.n(); }

/// A tile and a cluster, and what follows from them.
struct Choice {
  Choice(const Problem& p, Block block, Block cluster, int sms)
      : block(block),
        cluster(cluster),
        rows(static_cast<int>(ceil_div(p.m(), i64{block.m} * cluster.m))),
        columns(static_cast<int>(ceil_div(b_rows(p), i64{block.n} * cluster.n))),
        items(p.batch() * rows * columns),
        rounds(ceil_div<i64>(items, sms / cluster_size())),
        workers(static_cast<int>(ceil_div(items, rounds))),
        a_rows(cluster.n == 1 ? static_cast<int>(std::min<i64>(p.m(), block.m)) : block.m) {}

  [[nodiscard]] int cluster_size() const { return cluster.m * cluster.n; }

  Block block;
  Block cluster;
  int rows;  // of clusters' tiles
  int columns;
  i64 items;
  i64 rounds;
  int workers;  // the fewest that finish in as many rounds, which leaves each more power and bandwidth
  int a_rows;   // the TMA unit is slow to fill in rows past the end of `a`, so a block that loads alone asks for none
};

/// Of two things that run side by side, the slower sets the time, but one that comes close adds to it.
float slower(float a, float b) {
  const float ratio = std::min(a, b) / std::max({a, b, 1.0F});
  return std::max(a, b) * (1 + 0.19F * ratio * ratio * ratio * ratio);
}

/// Estimated SM clocks. The constants are fitted to an H100's times for every choice on 38 problems.
float cost(const Problem& p, const Choice& choice) {
  // A stage holds 128 bytes of each row. These are rows a clock.
  constexpr float into_one_sm = 0.52F;
  constexpr float out_of_l2 = 85;
  constexpr float out_of_dram = 14;

  const auto m = static_cast<float>(choice.block.m);
  const auto n = static_cast<float>(choice.block.n);
  const auto cluster_m = static_cast<float>(choice.cluster.m);
  const auto cluster_n = static_cast<float>(choice.cluster.n);
  const auto rounds = static_cast<float>(choice.rounds);
  const auto busy_sms = static_cast<float>(choice.workers * choice.cluster_size());

  // A lone warpgroup leaves the tensor core idle while it moves FP8 sums to FP32.
  const float promotion = is_fp8(p.a.dtype) && choice.block.m == core::warpgroup_rows ? 25 + n / 2 : 0;
  const float tensor = m * n / 32 + promotion;
  const float shared = m + n * m / core::warpgroup_rows;
  const auto a_rows = static_cast<float>(choice.a_rows);
  const float load = (a_rows + n) / into_one_sm + 1.2F * std::max(a_rows - static_cast<float>(p.m()), 0.0F);
  const float l2 = (a_rows / cluster_n + n / cluster_m) * busy_sms / out_of_l2;
  // The chip is bound by power, so traffic has a price even where it is not the bottleneck.
  const float stage = slower(std::max({tensor, shared, load}), l2) + 0.2F * l2;
  const auto stages = static_cast<float>(ceil_div<i64>(p.k() * size_of(p.a.dtype), 128));
  const float epilogue = 590 + 8.1F * n;

  // A row of `b` that two clusters need may have to reach both halves of L2. Fewer SMs keep DRAM a little less busy.
  const float of_b = static_cast<float>(b_rows(p)) * (choice.rows > 1 ? 1.25F : 1);
  const float rows = static_cast<float>(p.batch()) * (static_cast<float>(p.m()) + of_b);
  const float dram = stages * rows / out_of_dram * (1 + 2.8F / busy_sms);
  const float cluster_start = choice.cluster_size() > 1 ? 330 : 0;
  return slower(rounds * (stages * stage + epilogue), dram) + cluster_start;
}

std::string listed(std::span<const Block> shapes) {
  std::string text;
  for (const Block shape : shapes) text += concat(text.empty() ? "" : ", ", shape.m, "x", shape.n);
  return text;
}

/// All of `shapes`, or the one that the caller asks for.
std::span<const Block> narrowed(std::span<const Block> shapes, Block wanted, const char* name) {
  if (wanted.m == 0 && wanted.n == 0) return shapes;
  const auto found = std::ranges::find_if(shapes, [&](Block s) { return s.m == wanted.m && s.n == wanted.n; });
  if (found == shapes.end()) {
    fail(Error::Kind::value, "gemm: tuning.", name, "_m x ", name, "_n is ", wanted.m, "x", wanted.n,
         ", but for these operands it must be one of ", listed(shapes));
  }
  return {found, 1};
}

Choice choose(const Problem& p, const Config& features, const GemmTuning& tuning, int sms) {
  const Blocks possible = blocks(features);
  const auto tiles = narrowed(possible.span(), {tuning.block_m, tuning.block_n}, "block");
  const auto clusters = narrowed(all_clusters, {tuning.cluster_m, tuning.cluster_n}, "cluster");
  if (const int size = clusters.front().m * clusters.front().n; size > sms) {
    fail(Error::Kind::value, "gemm: tuning asks for clusters of ", size, " SMs, but max_sms is ", sms);
  }
  Choice best(p, tiles.front(), clusters.front(), sms);
  float least = std::numeric_limits<float>::infinity();
  for (const Block block : tiles) {
    for (const Block cluster : clusters) {
      // Unless it is asked for, no cluster has a block that would always be spare.
      const bool spare = clusters.size() > 1 && cluster.m > 1 && p.m() <= block.m;
      if (spare || cluster.m * cluster.n > sms) continue;
      const Choice choice(p, block, cluster, sms);
      if (const float estimate = cost(p, choice); estimate < least) {
        least = estimate;
        best = choice;
      }
    }
  }
  return best;
}

}  // namespace

bool reads_b_transposed(const Problem& problem) {
  return is_16_bit(problem.b.dtype) && problem.k() > 1 && !runtime::tma_can_address(problem.b) &&
         runtime::tma_can_address(transposed(problem.b)) &&
         (!is_gated(problem.activation.kind) || runtime::tma_can_address(transposed(problem.up)));
}

Config features_of(const Problem& problem) {
  const auto has = [&](Scaling kind) { return problem.a_scale.kind == kind || problem.b_scale.kind == kind; };
  return {.a = problem.a.dtype,
          .b = problem.b.dtype,
          .out = problem.out.dtype,
          .b_transposed = reads_b_transposed(problem),
          .aligned = tma_can_store(problem.out) && (!problem.residual || runtime::tma_can_address(*problem.residual)),
          .block_scales = has(Scaling::block),
          .row_scales = has(Scaling::row),
          .activation = problem.activation.kind,
          .has_residual = problem.residual.has_value(),
          .residual = problem.residual ? problem.residual->dtype : DType::f32};
}

Config with_block(Config config, Block block) {
  config.block_m = static_cast<u16>(block.m);
  config.block_n = static_cast<u16>(block.n);
  return config;
}

Blocks blocks(const Config& features) {
  Blocks result;
  for (const Block block : all_blocks) {
    // A transposed b comes in panels of 64 columns. Each half of a tile must lie within one block of scales, and a
    // gated tile's must be whole panels of the output.
    const int least_columns = features.b_transposed ? 64 : 32;
    const bool needs_power_of_2 = features.block_scales || features.gated();
    if (with_block(features, block).out_columns() < least_columns || (needs_power_of_2 && block.n == 192)) continue;
    result.all[result.count++] = block;
  }
  return result;
}

Kernel kernel_of(const Config& c) {
  constexpr const char* activations[] = {"none", "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh"};
  const char* activation = activations[static_cast<int>(c.activation)];
  return {.name = concat("gemm_", c.a, "_", c.b, c.b_transposed ? "t" : "", "_to_", c.out, "_", c.block_m, "x",
                         c.block_n, c.block_scales ? "_blocks" : "", c.row_scales ? "_rows" : "",
                         c.activation != ActivationKind::none ? concat("_", activation) : "",
                         c.has_residual ? concat("_plus_", c.residual) : "", c.aligned ? "" : "_unaligned"),
          .header = "ops/gemm/sm90.cuh",
          .expression =
              concat("samebits::ops::gemm::gemm_sm90<samebits::ops::gemm::Config{samebits::DType::", c.a,
                     ", samebits::DType::", c.b, ", samebits::DType::", c.out, ", ", c.b_transposed, ", ", c.aligned,
                     ", ", c.block_scales, ", ", c.row_scales, ", samebits::ActivationKind::", activation, ", ",
                     c.has_residual, ", samebits::DType::", c.residual, ", ", c.block_m, ", ", c.block_n, "}>")};
}

Plan plan(const Problem& problem, const GemmTuning& tuning, const runtime::GpuTraits& gpu) {
  const Config features = features_of(problem);
  const Choice choice = choose(problem, features, tuning, gpu.sms);
  const i64 items = choice.items;
  if (items > max_extent) {
    fail(Error::Kind::value, "gemm: out has ", items, " tiles, but a call may have at most ", max_extent);
  }
  const int rows = choice.rows;
  const int columns = choice.columns;
  // The tiles in flight read the least when they form a square, which for a full chip is about this tall.
  constexpr int band_height = 2048;
  const Schedule schedule = {.items = static_cast<int>(items),
                             .cluster_m = choice.cluster.m,
                             .cluster_n = choice.cluster.n,
                             .items_per_matrix = core::Divisor(rows * columns),
                             .inner_batch = core::Divisor(static_cast<int>(problem.out.shape[1])),
                             .order = {rows, columns, band_height / (choice.block.m * choice.cluster.m)}};
  const Config config = with_block(features, choice.block);
  const int cluster = choice.cluster_size();
  const int workers = choice.workers;
  return {.config = config,
          .schedule = schedule,
          .a_rows = choice.a_rows,
          .launch = {.blocks = workers * cluster,
                     .threads = config.threads(),
                     .cluster = cluster,
                     .shared_bytes = config.shared_bytes()}};
}

}  // namespace samebits::ops::gemm
