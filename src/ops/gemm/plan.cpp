#include "ops/gemm/plan.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <string>

#include "common/fail.h"
#include "ops/tma_views.h"

namespace samebits::ops::gemm {
namespace {

// A transposed b comes in panels of 64 columns, so it can't use the last one.
constexpr std::array<Block, 7> all_blocks = {
    {{128, 256}, {128, 192}, {128, 128}, {128, 64}, {64, 128}, {64, 64}, {64, 32}}};
constexpr std::array<Block, 3> all_clusters = {{{1, 1}, {2, 1}, {1, 2}}};

struct Choice {
  Block block;
  Block cluster;

  [[nodiscard]] int cluster_size() const { return cluster.m * cluster.n; }
  [[nodiscard]] int rows(const Problem& p) const { return ceil_div(static_cast<int>(p.m()), block.m * cluster.m); }
  [[nodiscard]] int columns(const Problem& p) const { return ceil_div(static_cast<int>(p.n()), block.n * cluster.n); }
  [[nodiscard]] i64 items(const Problem& p) const { return p.batch() * rows(p) * columns(p); }
};

/// Estimated SM clocks. A stage takes as long as the slowest of the tensor core, shared memory and L2.
float cost(const Problem& p, Choice choice, int sms) {
  constexpr float shared_bytes_per_clock = 128;
  constexpr float l2_bytes_per_clock = 3400;    // for the whole chip
  constexpr float sm_load_bytes_per_clock = 60;  // into one SM
  constexpr float stage_row_bytes = 128;

  const auto m = static_cast<float>(choice.block.m);
  const auto n = static_cast<float>(choice.block.n);
  const i64 items = choice.items(p);
  const i64 workers = std::min<i64>(items, sms / choice.cluster_size());
  const auto busy_sms = static_cast<float>(workers * choice.cluster_size());

  // A lone warpgroup leaves the tensor core idle while it moves FP8 sums to FP32.
  const float promotion = is_fp8(p.a.dtype) && choice.block.m == core::warpgroup_rows ? 100 + n / 2 : 0;
  const float tensor = m * n / 32 + promotion;
  const float loaded = (m + n) * stage_row_bytes;
  const float read = (m + n * m / core::warpgroup_rows) * stage_row_bytes;
  const float fetched =
      (m / static_cast<float>(choice.cluster.n) + n / static_cast<float>(choice.cluster.m)) * stage_row_bytes;
  const float l2 = fetched * busy_sms / l2_bytes_per_clock;
  // The chip is bound by power, so traffic has a price even where it is not the bottleneck.
  const float stage = std::max({tensor, read / shared_bytes_per_clock, loaded / sm_load_bytes_per_clock, l2}) + l2 / 8;

  const auto stages = static_cast<float>(ceil_div<i64>(p.k() * size_of(p.a.dtype), 128));
  const float epilogue = 300 + 3 * n;
  const float cluster_start = choice.cluster_size() > 1 ? 600 : 0;
  return static_cast<float>(ceil_div(items, workers)) * (stages * stage + epilogue) + cluster_start;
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

Choice choose(const Problem& p, const GemmTuning& tuning, int sms) {
  const auto tiles = narrowed(blocks(reads_b_transposed(p)), {tuning.block_m % 1000, tuning.block_n}, "block");
  const auto clusters = narrowed(all_clusters, {tuning.cluster_m, tuning.cluster_n}, "cluster");
  Choice best = {tiles.front(), clusters.front()};
  if (best.cluster_size() > sms) {
    fail(Error::Kind::value, "gemm: tuning asks for clusters of ", best.cluster_size(), " SMs, but max_sms is ", sms);
  }
  float least = std::numeric_limits<float>::infinity();
  for (const Block block : tiles) {
    for (const Block cluster : clusters) {
      const Choice choice = {block, cluster};
      if (choice.cluster_size() > sms) continue;
      const float estimate = cost(p, choice, sms);
      if (estimate < least) {
        least = estimate;
        best = choice;
      }
    }
  }
  return best;
}

}  // namespace

bool reads_b_transposed(const Problem& problem) {
  return is_16_bit(problem.b.dtype) && !runtime::tma_can_address(problem.b) &&
         runtime::tma_can_address(transposed(problem.b));
}

std::span<const Block> blocks(bool b_transposed) {
  return std::span(all_blocks).first(all_blocks.size() - (b_transposed ? 1 : 0));
}

Config config_for(const Problem& problem, Block block) {
  return {.a = problem.a.dtype,
          .b = problem.b.dtype,
          .out = problem.out.dtype,
          .b_transposed = reads_b_transposed(problem),
          .tma_store = tma_can_store(problem.out),
          .variant = 0,
          .block_m = static_cast<u16>(block.m),
          .block_n = static_cast<u16>(block.n)};
}

Kernel kernel_of(const Config& c) {
  return {.name = concat("gemm_", c.a, "_", c.b, c.b_transposed ? "t" : "", "_to_", c.out, "_", c.block_m, "x",
                         c.block_n, c.tma_store ? "" : "_unaligned"),
          .header = "ops/gemm/sm90.cuh",
          .expression = concat("samebits::ops::gemm::gemm_sm90<samebits::ops::gemm::Config{samebits::DType::", c.a,
                               ", samebits::DType::", c.b, ", samebits::DType::", c.out, ", ", c.b_transposed, ", ",
                               c.tma_store, ", ", +c.variant, ", ", c.block_m, ", ", c.block_n, "}>")};
}

Plan plan(const Problem& problem, const GemmTuning& tuning, const runtime::GpuTraits& gpu) {
  const Choice choice = choose(problem, tuning, gpu.sms);
  const i64 items = choice.items(problem);
  if (items > max_extent) {
    fail(Error::Kind::value, "gemm: out has ", items, " tiles, but a call may have at most ", max_extent);
  }
  const int rows = choice.rows(problem);
  const int columns = choice.columns(problem);
  // The tiles in flight read the least when they form a square, which for a full chip is about this tall.
  constexpr int band_height = 2048;
  const Schedule schedule = {.items = static_cast<int>(items),
                             .cluster_m = choice.cluster.m,
                             .cluster_n = choice.cluster.n,
                             .items_per_matrix = core::Divisor(rows * columns),
                             .inner_batch = core::Divisor(static_cast<int>(problem.out.shape[1])),
                             .order = {rows, columns, band_height / (choice.block.m * choice.cluster.m)}};
  Config config = config_for(problem, choice.block);
  config.variant = static_cast<u8>(tuning.block_m / 1000);
  const int cluster = choice.cluster_size();
  int workers = std::min(schedule.items, gpu.sms / cluster);
  if (config.variant & 128) workers = ceil_div(schedule.items, ceil_div(schedule.items, workers));
  config.variant &= 127;
  return {.config = config,
          .schedule = schedule,
          .launch = {.blocks = workers * cluster,
                     .threads = config.threads(),
                     .cluster = cluster,
                     .shared_bytes = config.shared_bytes()}};
}

}  // namespace samebits::ops::gemm
