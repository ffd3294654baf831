// Planning is pure, so it is tested here for GPUs of any size.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ops/attention/plan.h"
#include "ops/gemm/plan.h"

namespace samebits {
namespace {

constexpr runtime::GpuTraits h100 = {.sms = 132, .l2_bytes = 50 << 20};

class Random {
 public:
  int operator()(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }

 private:
  std::mt19937 engine_{1};
};

MutableTensorView view(DType type, const Dims& shape) { return {nullptr, type, shape, Device::cuda()}; }

ops::gemm::Problem gemm_problem(DType type, int batch, int m, int n, int k) {
  return ops::gemm::describe(view(type, {batch, m, k}), view(type, {batch, n, k}), view(DType::bf16, {batch, m, n}),
                             {});
}

ops::attention::Problem attention_problem(const Dims& q, const Dims& kv, const AttentionOptions& options) {
  const auto bf16 = [](const Dims& shape) { return view(DType::bf16, shape); };
  return ops::attention::describe(bf16(q), bf16(kv), bf16(kv), bf16(q), options);
}

/// Calls `visit(worker, work)` as the kernel's blocks would meet their work.
template <class Visit>
void walk(const ops::attention::Problem& problem, const ops::attention::Plan& plan, Visit visit) {
  const int workers = plan.launch.blocks / plan.launch.cluster;
  for (int worker = 0; worker < workers; ++worker) {
    for (int round = 0; core::dealt_item(round, worker, workers) < plan.schedule.items; ++round) {
      for (int rank = 0; rank < plan.launch.cluster; ++rank) {
        const int item = core::dealt_item(round, worker, workers);
        visit(worker, plan.schedule.work(problem.sequences, item, plan.launch.cluster, rank));
      }
    }
  }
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
    const auto [config, schedule, launch] = ops::gemm::plan(problem, tuning, {.sms = sms, .l2_bytes = 1 << 20});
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
        if (tile.m * config.block_m < problem.m() && tile.n * config.block_n < n) ++inside;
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

TEST(AttentionPlan, GivesEveryRowOnceWithAllOfItsKeys) {
  Random random;
  for (int trial = 0; trial < 100; ++trial) {
    const int batch = random(1, 3);
    const int tokens = random(1, 700);
    const int kv_heads = random(1, 3);
    const int group = std::array{1, 2, 3, 4, 6, 8, 32}[random(0, 6)];
    AttentionOptions options = {.causal = random(0, 1) == 1};
    if (random(0, 1) == 1) options.window.left = random(0, 400);
    const auto problem =
        attention_problem({batch, tokens, kv_heads * group, 64}, {batch, random(0, 900), kv_heads, 64}, options);
    const auto plan =
        ops::attention::plan(problem, {.cluster = random(0, 2)}, {.sms = random(2, 140), .l2_bytes = 1 << 19});

    std::set<std::tuple<int, int, int>> seen;
    walk(problem, plan, [&](int /*worker*/, const ops::attention::Work& work) {
      for (int row = 0; row < ops::attention::Config::block_rows; ++row) {
        const int token = work.first_token + plan.schedule.tokens_in(row);
        const int head = work.first_head + row % (1 << plan.schedule.pack_log2);
        if (token >= tokens) continue;
        ASSERT_TRUE(seen.emplace(work.batch, token, head).second);
        ASSERT_EQ(work.kv_head, head / group);
        const auto needed = ops::attention::tiles_of_keys(work.sequence.visible(token));
        ASSERT_TRUE(needed.empty() || work.tiles.contains(needed));
      }
    });
    ASSERT_EQ(std::ssize(seen), batch * tokens * kv_heads * group);
  }
}

TEST(AttentionPlan, BalancesCausalWork) {
  for (const auto& [batch, tokens] : {std::pair{16, 1024}, {4, 4096}, {1, 16384}, {3, 5000}}) {
    const auto problem = attention_problem({batch, tokens, 32, 128}, {batch, tokens, 8, 128}, {.causal = true});
    const auto plan = ops::attention::plan(problem, {}, h100);
    std::vector<double> tiles(plan.launch.blocks / plan.launch.cluster);
    walk(problem, plan, [&](int worker, const auto& work) { tiles[worker] += work.tiles.end - work.tiles.begin; });
    const double mean = std::reduce(tiles.begin(), tiles.end()) / static_cast<double>(tiles.size());
    EXPECT_LT(std::ranges::max(tiles) / mean, 1.04) << batch << " x " << tokens;
  }
}

}  // namespace
}  // namespace samebits
