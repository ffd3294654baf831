// Planning is pure, so it is tested here for GPUs of any size.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "ops/gemm/check.h"
#include "ops/gemm/sm90/choose.h"
#include "support/planning.h"
#include "support/refusal.h"

namespace samebits {
namespace {

ops::gemm::Problem gemm_problem(DType type, int batch, int m, int n, int k) {
  return ops::gemm::reduce(
      {view(type, {batch, m, k}), view(type, {batch, n, k}), {}, view(DType::bf16, {batch, m, n}), {}});
}

ops::gemm::sm90::Tactic tactic_for(ops::gemm::Problem problem, const GemmTuning& tuning,
                                   const runtime::GpuTraits& gpu) {
  problem.tuning = tuning;
  return ops::gemm::sm90::choose_tactic(problem, gpu);
}

TEST(Divisor, EqualsDivision) {
  constexpr int largest = 0x7fffffff;
  Random random;
  for (int trial = 0; trial < 20000; ++trial) {
    const int value = trial < 1000 ? trial + 1 : random(1, largest >> random(0, 20));
    const core::Divisor divisor(value);
    for (const int n : {0, value - 1, value, largest, largest / value * value - 1, random(0, largest)}) {
      ASSERT_EQ(divisor.quotient(n), n / value) << n << " / " << value;
    }
  }
}

using ops::gemm::ClusterSet;
using ops::gemm::ClusterShape;
using ops::gemm::Schedule;
using ops::gemm::Tile;

constexpr ClusterShape all_shapes[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

/// Any cluster shape and any fallback that goes with it, or the planner's own choice.
GemmTuning random_clusters(Random& random) {
  if (random(0, 5) == 0) return {};
  const ClusterShape cluster = all_shapes[random(0, 5)];
  const ClusterShape fallback = all_shapes[random(0, 2)];
  const bool pair = cluster.m % fallback.m == 0 && cluster.n % fallback.n == 0 && fallback.size() < cluster.size();
  return {.cluster_m = cluster.m,
          .cluster_n = cluster.n,
          .fallback_m = pair ? fallback.m : 0,
          .fallback_n = pair ? fallback.n : 0};
}

/// Has the clusters take turns in a random order, as the kernel does: from their fixed shares, or from one counter.
/// A cluster_set that is `stalled` never runs.
std::vector<Tile> run(const ops::gemm::sm90::Tactic& plan, bool queued, const ClusterSet* stalled, Random& random) {
  struct Cluster {
    int size;
    int index;
    int iteration = 0;
    int item = 0;
  };
  const Schedule& schedule = plan.schedule;
  std::vector<Cluster> running;
  for (const ClusterSet* cluster_set : {&schedule.preferred, &schedule.fallback}) {
    for (int i = 0; cluster_set != stalled && i < cluster_set->clusters; ++i)
      running.push_back({cluster_set->shape.size(), i});
  }
  std::vector<Tile> tiles;
  for (int counter = 0; !running.empty();) {
    const auto cluster = running.begin() + random(0, static_cast<int>(running.size()) - 1);
    const ClusterSet& cluster_set = schedule.cluster_set(cluster->size);
    if (!queued) cluster->item = cluster_set.fixed_item(cluster->index, cluster->iteration);
    if (queued && cluster_set.part(cluster->iteration) == 0) cluster->item = counter++;
    if (cluster->item >= schedule.items) {
      running.erase(cluster);
      continue;
    }
    for (int rank = 0; rank < cluster->size; ++rank) {
      tiles.push_back(schedule.tile(schedule.dense_item(cluster->item), cluster_set.place(rank, cluster->iteration),
                                    {plan.config.block_m, plan.config.block_n}, 0));
    }
    ++cluster->iteration;
  }
  return tiles;
}

TEST(GemmPlan, CoversEveryTileOnceUnderAnyMixOfClusters) {
  Random random;
  int mixed = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const int m = random(1, 6000);
    const int n = random(1, 3000);
    const auto problem =
        gemm_problem(trial % 2 == 0 ? DType::bf16 : DType::e4m3, random(1, 3), m, n, 16 * random(0, 300));
    const int sms = random(4, 160);
    const auto plan = tactic_for(problem, random_clusters(random), {.sms = sms, .clusters_of_4 = random(1, 40)});
    const Schedule& schedule = plan.schedule;
    ASSERT_LE(plan.launch(schedule.preferred).blocks + plan.launch(schedule.fallback).blocks, sms);
    ASSERT_LE(plan.shared_bytes, 1024 * runtime::hopper.shared_kib);

    // From a queue, either launch alone can finish the work.
    const bool queued = random(0, 1) == 0;
    const ClusterSet* stalls[] = {nullptr, &schedule.preferred, &schedule.fallback};
    const ClusterSet* stalled = queued && schedule.fallback.clusters > 0 ? stalls[random(0, 2)] : nullptr;
    mixed += schedule.fallback.clusters > 0 ? 1 : 0;

    std::set<std::tuple<int, int, int, int>> seen;
    i64 outputs = 0;
    for (const Tile& tile : run(plan, queued, stalled, random)) {
      ASSERT_TRUE(seen.emplace(tile.outer, tile.inner, tile.row, tile.column).second);
      ASSERT_LT(tile.outer, problem.out.shape[0]);
      ASSERT_LT(tile.inner, problem.out.shape[1]);
      ASSERT_GE(std::min(tile.row, tile.column), 0);
      ASSERT_EQ(tile.row % plan.config.block_m + tile.column % plan.config.block_n, 0);
      outputs += i64{std::max(tile.row_end - tile.row, 0)} * std::clamp<int>(n - tile.column, 0, plan.config.block_n);
    }
    ASSERT_EQ(outputs, problem.batch() * problem.m() * n);
  }
  EXPECT_GT(mixed, 100);
}

TEST(GemmPlan, BlocksShareLoadsWithThoseThatNeedTheSameTile) {
  for (const ClusterShape shape : all_shapes) {
    for (int rank = 0; rank < shape.size(); ++rank) {
      for (int other = 0; other < 16; ++other) {
        const bool exists = other < shape.size();
        EXPECT_EQ(shape.same_row(rank) >> other & 1, exists && shape.place(other).row == shape.place(rank).row);
        EXPECT_EQ(shape.same_column(rank) >> other & 1,
                  exists && shape.place(other).column == shape.place(rank).column);
      }
    }
  }
}

TEST(GemmPlan, CoversEveryItemOfAGroupOnce) {
  Random random;
  for (int trial = 0; trial < 300; ++trial) {
    const int rows = random(1, 70);
    const int columns = random(1, 20);
    Schedule schedule = {};
    schedule.band_rows = 1 << random(0, 5);
    schedule.columns = core::Divisor(columns);
    std::set<std::pair<int, int>> seen;
    for (int index = 0; index < rows * columns; ++index) {
      const auto [row, column] = schedule.group_coord(index, rows);
      ASSERT_TRUE(row >= 0 && row < rows && column >= 0 && column < columns && seen.emplace(row, column).second);
    }
  }
}

TEST(GemmPlan, PicksOnlyKernelsThatCanBeListedAhead) {
  for (const DType type : {DType::bf16, DType::e4m3}) {
    const auto listed = gemm_kernels(view(type, {1, 4096}), view(type, {4096, 4096}), view(DType::bf16, {1, 4096}));
    for (int m = 1; m <= 4096; ++m) {
      const Kernel kernel = kernel_of(tactic_for(gemm_problem(type, 1, m, 4096, 4096), {}, h100).config);
      ASSERT_NE(std::ranges::find(listed, kernel), listed.end()) << kernel.name << " at M = " << m;
    }
  }
}

TEST(GemmPlan, FillsTheChip) {
  for (const int m : {1, 64, 512, 8192}) {
    const auto plan = tactic_for(gemm_problem(DType::bf16, 1, m, 4096, 4096), {}, h100);
    EXPECT_GE(plan.launch(plan.schedule.preferred).blocks, 128) << m;
  }
}

TEST(GemmPlan, TakesClustersOfFourOnlyWhereTheyFit) {
  const auto bound_by_l2 = gemm_problem(DType::bf16, 1, 512, 1152, 4304);
  const auto size = [&](int room, const GemmTuning& tuning) {
    return tactic_for(bound_by_l2, tuning, {.sms = 132, .clusters_of_4 = room}).schedule.preferred.shape.size();
  };
  EXPECT_EQ(size(30, {}), 4);
  EXPECT_LT(size(0, {}), 4);
  EXPECT_THAT([&] { size(0, {.cluster_m = 2, .cluster_n = 2}); }, test::fails(Error::Kind::value, "2x2", "no room"));
}

TEST(GemmPlan, ASingleColumnOfKIsNotTransposed) {
  EXPECT_FALSE(ops::gemm::features_of(gemm_problem(DType::bf16, 1, 64, 64, 1), runtime::hopper).b_transposed);
}

TEST(GemmPlan, RefusesATuningWithoutAKernel) {
  const auto problem = gemm_problem(DType::bf16, 1, 64, 64, 64);
  const auto message = [&](const GemmTuning& tuning, int sms) -> std::string {
    try {
      tactic_for(problem, tuning, h100.limited_to(sms));
    } catch (const Error& error) {
      return error.what();
    }
    return "accepted";
  };
  EXPECT_NE(message({.block_m = 96, .block_n = 96}, 0).find("96x96"), std::string::npos);
  EXPECT_NE(message({.cluster_m = 3, .cluster_n = 1}, 0).find("1x1, 2x1, 1x2"), std::string::npos);
  EXPECT_NE(message({.cluster_m = 2, .cluster_n = 1}, 1).find("max_sms is 1"), std::string::npos);
  EXPECT_NE(message({.block_m = 32, .block_n = 16, .cluster_m = 4, .cluster_n = 1}, 0).find("8 rows"),
            std::string::npos);
  EXPECT_NE(message({.fallback_m = 2, .fallback_n = 1}, 0).find("needs cluster_m"), std::string::npos);
  for (const ClusterShape fallback : {ClusterShape{1, 2}, {4, 1}, {2, 2}}) {
    const GemmTuning tuning = {.cluster_m = 4, .cluster_n = 1, .fallback_m = fallback.m, .fallback_n = fallback.n};
    EXPECT_NE(message(tuning, 0).find("must be smaller and divide"), std::string::npos);
  }
}

}  // namespace
}  // namespace samebits
