// Planning is pure, so it is tested here for GPUs of any size.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ops/gemm/plan.h"
#include "support/planning.h"

namespace samebits {
namespace {

ops::gemm::Problem gemm_problem(DType type, int batch, int m, int n, int k) {
  return ops::gemm::describe(view(type, {batch, m, k}), view(type, {batch, n, k}), view(DType::bf16, {batch, m, n}),
                             {});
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

TEST(GemmPlan, CoversEveryTileOnce) {
  Random random;
  for (int trial = 0; trial < 500; ++trial) {
    const int batch = random(1, 3);
    const int m = random(1, 6000);
    const int n = random(1, 3000);
    const int sms = random(2, 160);
    const int shape = random(0, 2);
    const GemmTuning tuning = {.cluster_m = shape == 0 ? 0 : shape, .cluster_n = shape == 0 ? 0 : 3 - shape};
    const auto problem = gemm_problem(trial % 2 == 0 ? DType::bf16 : DType::e4m3, batch, m, n, 16 * random(0, 300));
    const auto [config, schedule, a_rows, launch] = ops::gemm::plan(problem, tuning, {.sms = sms, .l2_bytes = 1 << 20});
    ASSERT_LE(launch.blocks, sms);
    ASSERT_EQ(launch.blocks % launch.cluster, 0);
    ASSERT_LE(launch.shared_bytes, core::sm90_shared_bytes);

    std::set<std::tuple<int, int, int, int>> seen;
    int inside = 0;
    for (int item = 0; item < schedule.items; ++item) {
      for (int rank = 0; rank < launch.cluster; ++rank) {
        const auto tile = schedule.tile(item, rank);
        ASSERT_TRUE(seen.emplace(tile.outer, tile.inner, tile.m, tile.n).second);
        ASSERT_LT(tile.outer, problem.out.shape[0]);
        ASSERT_LT(tile.inner, problem.out.shape[1]);
        ASSERT_GE(std::min(tile.m, tile.n), 0);
        if (i64{tile.m} * config.block_m < problem.m() && tile.n * config.block_n < n) ++inside;
      }
    }
    ASSERT_EQ(inside, problem.batch() * ceil_div<i64>(problem.m(), config.block_m) * ceil_div<int>(n, config.block_n));
  }
}

TEST(GemmPlan, PicksOnlyKernelsThatCanBeListedAhead) {
  for (const DType type : {DType::bf16, DType::e4m3}) {
    const auto listed = ops::gemm::gpu_kernels(gemm_problem(type, 1, 1, 4096, 4096));
    for (int m = 1; m <= 4096; ++m) {
      const Kernel kernel = kernel_of(ops::gemm::plan(gemm_problem(type, 1, m, 4096, 4096), {}, h100).config);
      ASSERT_NE(std::ranges::find(listed, kernel), listed.end()) << kernel.name << " at M = " << m;
    }
  }
}

TEST(GemmPlan, FillsTheChip) {
  for (const int m : {1, 64, 512, 8192}) {
    EXPECT_GE(ops::gemm::plan(gemm_problem(DType::bf16, 1, m, 4096, 4096), {}, h100).launch.blocks, 128) << m;
  }
}

TEST(GemmPlan, ASingleColumnOfKIsNotTransposed) {
  EXPECT_FALSE(ops::gemm::features_of(gemm_problem(DType::bf16, 1, 64, 64, 1)).b_transposed);
}

TEST(GemmPlan, RefusesATuningWithoutAKernel) {
  const auto problem = gemm_problem(DType::bf16, 1, 64, 64, 64);
  const auto message = [&](const GemmTuning& tuning, int sms) -> std::string {
    try {
      ops::gemm::plan(problem, tuning, h100.limited_to(sms));
    } catch (const Error& error) {
      return error.what();
    }
    return "accepted";
  };
  EXPECT_NE(message({.block_m = 96, .block_n = 96}, 0).find("96x96"), std::string::npos);
  EXPECT_NE(message({.cluster_m = 3, .cluster_n = 1}, 0).find("1x1, 2x1, 1x2"), std::string::npos);
  EXPECT_NE(message({.cluster_m = 2, .cluster_n = 1}, 1).find("max_sms is 1"), std::string::npos);
}

}  // namespace
}  // namespace samebits
