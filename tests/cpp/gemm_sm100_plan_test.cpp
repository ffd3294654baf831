// The plans of Blackwell's GEMM.
#include <gmock/gmock.h>

#include <set>
#include <tuple>

#include "ops/gemm/check.h"
#include "ops/gemm/sm100/plan.h"
#include "support/planning.h"
#include "support/refusal.h"

namespace samebits::test {
namespace {

namespace sm100 = ops::gemm::sm100;
using ops::gemm::Problem;

constexpr int sms = 8;
constexpr runtime::GpuTraits small_b200 = {.sms = sms, .arch = &runtime::architectures[1]};

Problem problem_of(int m, int n, int k, int batch = 1) {
  const DType type = DType::bf16;
  return ops::gemm::reduce({view(type, {batch, m, k}), view(type, {batch, n, k}), {}, view(type, {batch, m, n}), {}});
}

sm100::Tactic tactic_for(Problem problem, const GemmTuning& tuning, const runtime::GpuTraits& gpu, int max_sms = 0) {
  problem.tuning = tuning;
  return sm100::choose_tactic(problem, runtime::Plan(gpu, nullptr, max_sms));
}

GemmTuning tuning_of(std::array<int, 4> mix, GemmScheduler scheduler) {
  return {.cluster_m = mix[0], .cluster_n = mix[1], .fallback_m = mix[2], .fallback_n = mix[3], .scheduler = scheduler};
}

/// A block as `walk_tiles` sees it. Launch control only changes who stands in for whom, so here it has nothing to give.
struct LoneBlock {
  int index;
  int size;

  [[nodiscard]] int block() const { return index; }
  [[nodiscard]] int rank() const { return index % size; }
  [[nodiscard]] int cluster_size() const { return size; }
  static int read_reply() { return -1; }
  static void ask_for_cluster() {}
  static void expect(auto...) {}
  static void wait(auto...) {}
  static void arrive(auto...) {}
};

TEST(Sm100Plan, AnyGridInAnyMixCoversEveryTileOnce) {
  constexpr std::array<int, 4> mixes[] = {{1, 1, 0, 0}, {2, 1, 0, 0}, {1, 2, 0, 0}, {2, 2, 0, 0},
                                          {4, 1, 0, 0}, {1, 4, 0, 0}, {1, 2, 1, 1}, {1, 4, 1, 1},
                                          {1, 4, 1, 2}, {2, 2, 2, 1}, {4, 1, 2, 1}};
  Random random;
  for (int trial = 0; trial < 1100; ++trial) {
    const Problem problem = problem_of(random(1, 5000), random(1, 3000), 64, random(1, 3));
    const GemmTuning tuning =
        tuning_of(mixes[trial % 11], trial % 2 == 0 ? GemmScheduler::fixed : GemmScheduler::queue);
    const sm100::Tactic plan = tactic_for(problem, tuning, {.sms = random(4, 160), .arch = small_b200.arch});
    const int width = plan.config.gemm.block_n;
    std::set<std::array<int, 4>> tiles;
    const auto find = [&](int index, ops::gemm::Item& item) {
      item = plan.schedule.dense_item(index);
      return true;
    };
    const auto visit = [&](const ops::gemm::Tile& tile) {
      if (tile.row >= tile.row_end || tile.column >= problem.n()) return;
      EXPECT_TRUE(tiles.insert({tile.outer, tile.inner, tile.row, tile.column}).second) << "trial " << trial;
    };
    const runtime::LaunchShape launch = plan.launch();
    const int preferred = std::max(launch.preferred_cluster, launch.cluster);
    for (LoneBlock block = {}; block.index < launch.blocks; ++block.index) {
      if (block.index % preferred == 0) block.size = random(0, 1) == 0 ? preferred : launch.cluster;
      sm100::walk_tiles(block, {plan.schedule, {sm100::block_m, width}, 1, plan.launch_control}, find, visit);
    }
    ASSERT_EQ(std::ssize(tiles), problem.batch() * ceil_div<i64>(problem.m(), 128) * ceil_div<i64>(problem.n(), width))
        << "trial " << trial;
  }
}

TEST(Sm100Plan, ShapesThatCannotPairAreRefused) {
  const auto planning = [](const GemmTuning& tuning) {
    return [tuning] { tactic_for(problem_of(512, 512, 512), tuning, small_b200); };
  };
  EXPECT_THAT(planning(tuning_of({2, 2, 1, 2}, {})),
              fails(Error::Kind::value, "2x2", "1x2", "fallback_m must be even"));
  EXPECT_THAT(planning(tuning_of({4, 1, 1, 2}, {})), fails(Error::Kind::value, "4x1", "1x2", "divide"));
  EXPECT_THAT(planning(tuning_of({3, 1, 0, 0}, {})), fails(Error::Kind::value, "3x1", "2x1"));
  EXPECT_THAT(planning({.block_m = 64, .block_n = 128}), fails(Error::Kind::value, "64x128", "128x128"));
}

TEST(Sm100Plan, MaxSmsHoldsTheGrid) {
  const Problem problem = problem_of(4096, 4096, 64);
  EXPECT_TRUE(tactic_for(problem, {}, small_b200).launch_control);
  for (int max_sms = 1; max_sms < sms; ++max_sms) {
    EXPECT_LE(tactic_for(problem, {.scheduler = GemmScheduler::queue}, small_b200, max_sms).launch().blocks, max_sms);
  }
}

TEST(Sm100Plan, OnlySm107DoublesKAndInEveryTileOfANarrowType) {
  for (const char* name : {"sm_100a", "sm_103a", "sm_107a"}) {
    const runtime::GpuTraits gpu = {.sms = sms, .arch = &runtime::architecture_named(name)};
    for (const DType type : {DType::bf16, DType::e4m3}) {
      for (const int m : {1, 200, 5000}) {
        const Problem problem =
            ops::gemm::reduce({view(type, {m, 256}), view(type, {512, 256}), {}, view(DType::bf16, {m, 512}), {}});
        EXPECT_EQ(tactic_for(problem, {}, gpu).config.double_k, gpu.arch->minor == 7 && is_fp8(type)) << name << m;
      }
    }
  }
}

TEST(Sm100Plan, EveryKindHasATileThatFits) {
  using enum DType;
  using enum Format;
  constexpr std::tuple<DType, Format, DType, Format> operands[] = {
      {bf16, plain, bf16, plain},     {e4m3, fp8_1x128, e5m2, fp8_1x128}, {e4m3, mxfp8, e4m3, mxfp8},
      {e2m1x2, mxfp4, e2m1x2, mxfp4}, {e2m1x2, nvfp4, e2m1x2, nvfp4},     {f16, plain, e2m1x2, nvfp4},
      {bf16, plain, e4m3, fp8_1x128}, {e4m3, mxfp8, e2m1x2, mxfp4},       {e2m1x2, nvfp4, e4m3, mxfp8}};
  for (const auto& [a, a_blocks, b, b_blocks] : operands) {
    for (int options = 0; options < 32; ++options) {
      ops::gemm::Config features = {a, b, e4m3, a_blocks, b_blocks};
      const int pair_size = 1 + options % 2;
      features.b_transposed = (options & 2) != 0 && is_16_bit(b);
      features.row_scales = (options & 4) != 0;
      if ((options & 8) != 0) features.activation = ActivationKind::swiglu;
      if ((options & 16) != 0) features.out_format = features.dequantizes() ? mxfp8 : fp8_1x128;
      const ops::gemm::Blocks tiles = sm100::blocks(features, pair_size);
      ASSERT_GT(tiles.count, 0);
      for (const ops::gemm::Block tile : tiles.span()) {
        const sm100::Config c = sm100::config_of(features, tile, pair_size);
        const bool aligned =
            (c.stage_bytes() | c.b_load_offset() | c.a_load_offset() | c.b_load().bytes()) % 1024 == 0 &&
            c.shared().reply % 16 == 0;
        // A second block on the SM could wait for ever for tensor memory that its pair's other half holds up.
        const bool fits_once = c.shared().bytes <= 1024 * small_b200.arch->shared_kib &&
                               2 * c.shared().bytes > 1024 * small_b200.arch->shared_kib;
        ASSERT_TRUE(c.mma().valid() && aligned && fits_once && c.stages() > 2 && c.tmem_columns() <= core::tmem_columns)
            << kernel_of(c).name;
      }
    }
  }
}

}  // namespace
}  // namespace samebits::test
