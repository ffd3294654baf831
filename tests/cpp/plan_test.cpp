// What every operator's plan must keep to, and how a `Config` names its kernel.
#include <gmock/gmock.h>

#include <array>
#include <map>

#include "ops/attention/common/plan.h"
#include "ops/gemm/check.h"
#include "ops/gemm/sm100/config.h"
#include "ops/scan/problem.h"
#include "support/planning.h"

namespace samebits {
namespace {

using runtime::Plan;

TEST(KernelOf, SpellsEveryFieldOfNestedConfigs) {
  ops::gemm::sm100::Config config = {{.a = DType::f16, .b = DType::e2m1x2, .out = DType::f32}, false, 2};
  config.gemm.b_blocks = Format::nvfp4;
  config.gemm.block_m = 128;
  config.gemm.block_n = 64;
  const Kernel kernel = kernel_of(config);
  EXPECT_EQ(kernel.name, "gemm_sm100_f16_e2m1x2_f32_b_blocks.nvfp4_aligned_f32_128x64_shared_kib.227_pair_size.2");
  EXPECT_THAT(kernel.expression,
              testing::StartsWith("samebits::ops::gemm::sm100::gemm_sm100<samebits::ops::gemm::sm100::Config{.gemm = "
                                  "samebits::ops::gemm::Config{.a = samebits::DType::f16, "));
  EXPECT_THAT(kernel.expression,
              testing::EndsWith(".block_n = 64, .shared_kib = 227}, .double_k = false, .pair_size = 2}>"));
}

TEST(Plan, AlignsRegionsWhereverTheWorkspaceLies) {
  Plan plan(runtime::hopper);
  const auto address = [](const void* pointer) { return reinterpret_cast<u64>(pointer); };
  const u64 first = address(plan.take(1));
  const u64 second = address(plan.take(200, 128));
  const u64 third = address(plan.take(1));
  EXPECT_EQ(second % 128, 0);
  EXPECT_TRUE(first + 16 <= second && second + 200 <= third);

  const std::size_t before = plan.workspace_bytes();
  for (const int bytes : {64, 32}) plan.with_temporary_workspace([&] { plan.take(bytes); });
  EXPECT_EQ(plan.workspace_bytes(), before + 64);
}

/// `Call::workspace_bytes` asks only each family's architecture with the most SMs.
void expect_the_most_workspace_on_the_most_sms(const auto& add_launches) {
  std::map<const runtime::Architecture*, std::size_t> bytes;
  for (const runtime::Architecture& arch : runtime::architectures) {
    Plan plan(arch);
    add_launches(plan);
    bytes[&arch] = plan.workspace_bytes();
  }
  for (const runtime::Architecture& small : runtime::architectures) {
    for (const runtime::Architecture& large : runtime::architectures) {
      if (small.family != large.family || small.most_sms > large.most_sms) continue;
      EXPECT_LE(bytes[&small], bytes[&large]) << small.name << " and " << large.name;
    }
  }
}

/// Callers size the workspace without a GPU, and list the kernels for one size.
void expect_the_same_on_any_number_of_sms(const auto& add_launches, Random& random) {
  expect_the_most_workspace_on_the_most_sms(add_launches);
  for (const runtime::Architecture& arch : runtime::architectures) {
    std::vector<Kernel> listed;
    Plan listing(arch, &listed);
    add_launches(listing);
    Plan largest(arch);
    add_launches(largest);

    std::vector<Kernel> launched;
    const runtime::GpuTraits traits = {.sms = random(2, arch.most_sms), .l2_bytes = 1 << random(20, 27), .arch = &arch};
    Plan smaller(traits, nullptr, random(0, 40));
    add_launches(smaller);
    Plan smaller_listing(traits, &launched);
    add_launches(smaller_listing);
    EXPECT_EQ(smaller.workspace_bytes(), largest.workspace_bytes()) << arch.name;
    EXPECT_THAT(launched, testing::IsSubsetOf(listed)) << arch.name;
  }
}

TEST(Plan, NeitherTheWorkspaceNorTheKernelsFollowTheSms) {
  Random random;
  for (int trial = 0; trial < 60; ++trial) {
    const DType type = trial % 2 == 0 ? DType::bf16 : DType::e4m3;
    const i64 rows = random(1, 1 << random(0, 13));
    const i64 length = random(1, 1 << random(0, 15));
    const ops::gemm::Arguments product = {view(type, {rows, length}),
                                          view(type, {8, 512, length}),
                                          RowGroups{view(DType::i32, {9})},
                                          view(DType::bf16, {rows, 512}),
                                          {}};
    expect_the_same_on_any_number_of_sms([&](Plan& plan) { ops::gemm::plan(product, plan); }, random);

    const Operand keys = view(type, {2, length, 2, 128});
    const auto attention =
        ops::attention::describe(view(type, {2, rows, 8, 128}), keys, keys, view(DType::bf16, {2, rows, 8, 128}), {});
    const std::array backends = {&ops::attention::sm80::backend, &ops::attention::sm90::backend,
                                 &ops::attention::sm100::backend};
    expect_the_same_on_any_number_of_sms(
        [&](Plan& plan) { backends[static_cast<int>(plan.arch().family)]->plan(attention, plan); }, random);

    const MutableTensorView x = view(DType::f32, {rows, length});
    const auto scan = ops::scan::describe(x, x, {.axis = trial / 2 % 2});
    expect_the_same_on_any_number_of_sms([&](Plan& plan) { ops::scan::gpu::plan(scan, plan); }, random);
  }
}

}  // namespace
}  // namespace samebits
