// The portable GEMM's planning is pure, so it is tested here for GPUs of any size.
#include <gtest/gtest.h>

#include <algorithm>

#include "ops/gemm/check.h"
#include "ops/gemm/sm80/choose.h"
#include "support/planning.h"

namespace samebits::ops::gemm::sm80 {
namespace {

Problem problem_of(DType a, DType b, int m, int n, int k) {
  return reduce({view(a, {m, k}), view(b, {n, k}), {}, view(DType::bf16, {m, n}), {}});
}

Config chosen(const Problem& problem, int sms) {
  const Architecture& arch = runtime::architecture_named("sm_80");
  return choose(problem, portable_features(problem, arch), {.sms = sms, .arch = &arch});
}

void expect_tiles_that_fit(gemm::Config features, u16 shared_kib) {
  features.shared_kib = shared_kib;
  const Blocks tiles = blocks(features);
  EXPECT_GT(tiles.count, 0) << kernel_of(Config{features}).name;
  for (const Block block : tiles.span()) {
    const Config config = {with_block(features, block)};
    const SharedLayout layout = config.shared();
    const bool whole_warps = config.multiplying_warps() > 0 && block.n % config.shape().warp_n == 0;
    EXPECT_TRUE(whole_warps && layout.stages >= 2 && layout.bytes <= 1024 * features.shared_kib)
        << kernel_of(config).name;
  }
}

TEST(PortableGemmPlan, EveryCallHasTilesThatFitEveryTarget) {
  using enum DType;
  using enum Format;
  struct Side {
    DType type;
    Format blocks;
  };
  constexpr Side sides[] = {{bf16, plain}, {e4m3, plain},   {e4m3, fp8_1x128},
                            {e4m3, mxfp8}, {e2m1x2, mxfp4}, {e2m1x2, nvfp4}};
  for (const Side a : sides) {
    for (const Side b : sides) {
      if ((b.type == bf16 && a.type != bf16) || (scales_partial_sums(a.blocks) && scales_elements(b.blocks))) continue;
      for (const Side out : sides) {
        gemm::Config features = {a.type, b.type, out.type, a.blocks, b.blocks, out.blocks};
        if (out.blocks != plain && !epilogue_quantizes(out.blocks, features.dequantizes())) continue;
        for (const ActivationKind activation : {ActivationKind::none, ActivationKind::swiglu}) {
          features.activation = activation;
          expect_tiles_that_fit(features, small_sm_kib);
          expect_tiles_that_fit(features, large_sm_kib);
        }
      }
    }
  }
}

TEST(PortableGemmPlan, FillsTheChip) {
  for (const DType b : {DType::bf16, DType::e4m3}) {
    for (const int sms : {108, 132}) {
      for (const int m : {1, 16, 64, 512, 8192}) {
        const Problem problem = problem_of(DType::bf16, b, m, 4096, 4096);
        const gemm::Config tile = chosen(problem, sms).gemm;
        EXPECT_GE(Choice(problem, tile, {}, sms).items, sms / 2) << m;
        EXPECT_LE(tile.block_m, std::max(m, 16)) << m;
      }
    }
  }
}

TEST(PortableGemmPlan, ALargeProductHasTheLargestWarpTiles) {
  const Shape shape = chosen(problem_of(DType::bf16, DType::bf16, 8192, 8192, 8192), 132).shape();
  EXPECT_EQ(shape.warp_m * shape.warp_n, 64 * 64);
}

TEST(PortableGemmPlan, TwoBlocksOfFourWarpsShareAnSm) {
  const Problem problem = problem_of(DType::bf16, DType::bf16, 512, 512, 512);
  for (const Architecture& arch : runtime::architectures) {
    if (!arch.portable()) continue;
    const gemm::Config features = portable_features(problem, arch);
    const Blocks tiles = blocks(features);
    for (const Block block : tiles.span()) {
      const Config config = {with_block(features, block)};
      EXPECT_GE(resident_blocks(config, arch) * config.threads(), 5 * core::warp_threads) << kernel_of(config).name;
    }
  }
}

}  // namespace
}  // namespace samebits::ops::gemm::sm80
