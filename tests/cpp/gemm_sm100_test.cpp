// Blackwell's GEMM without a Blackwell: its plans, and its protocol on a simulated GPU.
#include <gmock/gmock.h>

#include <set>
#include <tuple>

#include "support/planning.h"
#include "support/refusal.h"
#include "support/simulated_gpu.h"

namespace samebits::test {
namespace {

using ops::gemm::Problem;

constexpr int sms = 8;
constexpr runtime::GpuTraits small_b200 = {.sms = sms, .arch = &runtime::architectures[1]};

struct Operands {
  DType a;
  DType b;
  Format blocks = Format::plain;
};
// Whole sums, promoted ones, scale tiles, and decoding with promotion after every other stage.
constexpr Operands kinds[] = {{DType::bf16, DType::bf16},
                              {DType::e4m3, DType::e4m3},
                              {DType::e4m3, DType::e4m3, Format::mxfp8},
                              {DType::bf16, DType::e4m3, Format::fp8_1x128}};

Problem problem_of(Operands kind, int batch, int m, int n, int k) {
  Problem problem = ops::gemm::describe(view(DType::bf16, {batch, m, k}), view(DType::bf16, {batch, n, k}),
                                        view(DType::bf16, {batch, m, n}), {});
  problem.a.elements.dtype = kind.a;
  problem.b.elements.dtype = kind.b;
  problem.b.blocks.format = kind.blocks;
  if (kind.a == kind.b) problem.a.blocks.format = kind.blocks;
  return problem;
}

/// Every preferred shape, alone and with each fallback that goes with it.
constexpr std::array<int, 4> mixes[] = {{1, 1, 0, 0}, {2, 1, 0, 0}, {1, 2, 0, 0}, {2, 2, 0, 0},
                                        {4, 1, 0, 0}, {1, 4, 0, 0}, {1, 2, 1, 1}, {1, 4, 1, 1},
                                        {1, 4, 1, 2}, {2, 2, 2, 1}, {4, 1, 2, 1}};

GemmTuning tuning_of(std::array<int, 4> mix, GemmScheduler scheduler) {
  return {.cluster_m = mix[0], .cluster_n = mix[1], .fallback_m = mix[2], .fallback_n = mix[3], .scheduler = scheduler};
}

TEST(Sm100Protocol, FinishesEveryTileOnceUnderAnyMixAndOrder) {
  Random random;
  int takeovers = 0;
  for (int trial = 0; trial < std::ssize(kinds) * std::ssize(mixes) * 2 * 3; ++trial) {
    const int batch = random(1, 2);
    const Problem problem =
        problem_of(kinds[trial / 2 % 4], batch, random(1, 700), random(1, 700), trial % 13 == 0 ? 0 : random(1, 900));
    const GemmScheduler scheduler = trial % 2 == 0 ? GemmScheduler::fixed : GemmScheduler::queue;
    const sm100::Plan plan = sm100::plan(problem, tuning_of(mixes[trial % std::size(mixes)], scheduler), small_b200);
    SimulatedGpu gpu(plan, sms, trial, std::bind_front(&sm100::Protocol::arrivals, plan.config.protocol()));
    ASSERT_EQ(gpu.run(), "") << "trial " << trial;
    takeovers += gpu.takeovers;

    std::set<std::array<int, 4>> tiles;
    for (const Tile& tile : gpu.finished) {
      if (tile.row >= tile.row_end || tile.column >= problem.n()) continue;
      ASSERT_TRUE(tiles.insert({tile.outer, tile.inner, tile.row, tile.column}).second) << "trial " << trial;
    }
    ASSERT_EQ(std::ssize(tiles),
              problem.batch() * ceil_div<i64>(problem.m(), 128) * ceil_div<i64>(problem.n(), plan.config.gemm.block_n))
        << "trial " << trial;
  }
  EXPECT_GT(takeovers, 100);
}

/// What goes wrong first, within a few seeds, if one kind of barrier is initialized with `count(right_count)`.
std::string fault_with(Barrier planted, int (*count)(int)) {
  const sm100::Plan plan =
      sm100::plan(problem_of(kinds[3], 1, 1024, 1024, 640), tuning_of({2, 2, 2, 1}, GemmScheduler::queue), small_b200);
  const auto arrivals = [&](Barrier barrier, int cluster_size) {
    const int right = plan.config.protocol().arrivals(barrier, cluster_size);
    return barrier == planted ? count(right) : right;
  };
  std::string fault;
  for (unsigned seed = 0; seed < 20 && fault.empty(); ++seed) fault = SimulatedGpu(plan, sms, seed, arrivals).run();
  return fault;
}

TEST(Sm100Protocol, APlantedCountIsCaught) {
  // The count of one cluster shape in the other: the preferred one's hangs, and the fallback's frees a stage early.
  EXPECT_EQ(fault_with(Barrier::consumed, [](int) { return 2; }), "deadlock");
  EXPECT_NE(fault_with(Barrier::consumed, [](int) { return 1; }), "");
  // A pair's count without its second block.
  EXPECT_NE(fault_with(Barrier::prepared, [](int right) { return right / 2; }), "");
  EXPECT_NE(fault_with(Barrier::drained, [](int right) { return right / 2; }), "");
  for (int kind = 0; kind < sm100::barrier_kinds; ++kind) {
    EXPECT_NE(fault_with(static_cast<Barrier>(kind), [](int right) { return right + 1; }), "") << kind;
  }
}

TEST(Sm100Plan, ShapesThatCannotPairAreRefused) {
  const auto planning = [](const GemmTuning& tuning) {
    return [tuning] { sm100::plan(problem_of(kinds[2], 1, 512, 512, 512), tuning, small_b200); };
  };
  EXPECT_THAT(planning(tuning_of({2, 2, 1, 2}, {})),
              fails(Error::Kind::value, "2x2", "1x2", "fallback_m must be even"));
  EXPECT_THAT(planning(tuning_of({4, 1, 1, 2}, {})), fails(Error::Kind::value, "4x1", "1x2", "divide"));
  EXPECT_THAT(planning(tuning_of({3, 1, 0, 0}, {})), fails(Error::Kind::value, "3x1", "2x1"));
  EXPECT_THAT(planning({.block_m = 64, .block_n = 128}), fails(Error::Kind::value, "64x128", "128x128"));
}

TEST(Sm100Plan, MaxSmsHoldsTheGrid) {
  const Problem problem = problem_of(kinds[0], 1, 4096, 4096, 64);
  EXPECT_TRUE(sm100::plan(problem, {}, small_b200).launch_control);
  for (int max_sms = 1; max_sms < sms; ++max_sms) {
    EXPECT_LE(sm100::plan(problem, {.scheduler = GemmScheduler::queue}, small_b200, max_sms).launch().blocks, max_sms);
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
      if ((options & 16) != 0) features.out_format = features.decoded() ? mxfp8 : fp8_1x128;
      const ops::gemm::Blocks tiles = sm100::blocks(features, pair_size);
      ASSERT_GT(tiles.count, 0);
      for (const ops::gemm::Block tile : tiles.span()) {
        const sm100::Config c = sm100::config_of(features, tile, pair_size);
        const bool aligned =
            (c.stage_bytes() | c.b_load_offset() | c.a_load_offset() | c.b_load().bytes()) % 1024 == 0 &&
            c.reply_offset() % 16 == 0;
        // A second block on the SM could wait for ever for tensor memory that its pair's other half holds up.
        const bool fits_once =
            c.shared_bytes() <= small_b200.arch->shared_bytes && 2 * c.shared_bytes() > small_b200.arch->shared_bytes;
        ASSERT_TRUE(c.mma().valid() && aligned && fits_once && c.stages() > 2 &&
                    c.tensor_columns() <= core::tensor_columns)
            << kernel_of(c).name;
      }
    }
  }
}

}  // namespace
}  // namespace samebits::test
