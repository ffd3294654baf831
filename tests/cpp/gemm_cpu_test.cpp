#include <gmock/gmock.h>

#include <array>
#include <cfenv>
#include <cmath>
#include <utility>
#include <vector>

#include "ops/gemm/check.h"
#include "samebits/grouped_gemm.h"
#include "samebits/text.h"
#include "support/host_tensor.h"
#include "support/refusal.h"
#include "support/threads.h"

namespace samebits {
namespace {

using DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2;
using test::fails;
using test::HostTensor;
using test::slice;
using testing::ElementsAre;
using enum Error::Kind;

HostTensor product(const Operand& a, const Operand& b, const GemmOptions& options = {}) {
  HostTensor out(f32, gemm_output(a, b).shape);
  gemm(a, b, out.output(), options);
  return out;
}

class GemmCpu : public testing::TestWithParam<DType> {};
INSTANTIATE_TEST_SUITE_P(Types, GemmCpu, testing::Values(bf16, f16, e4m3, e5m2), testing::PrintToStringParamName());

TEST_P(GemmCpu, MeetsTheAccuracyLimit) {
  constexpr i64 m = 65;
  constexpr i64 n = 67;
  constexpr i64 k = 1001;
  for (const float mean : {0.0F, 1.0F}) {
    const auto a = HostTensor::normal(GetParam(), {m, k}, 1, mean);
    const auto b = HostTensor::normal(GetParam(), {n, k}, 2, mean);
    const auto bias = HostTensor::normal(f16, {n}, 3);
    const std::vector<double> as = a.values();
    const std::vector<double> bs = b.values();
    std::vector<double> expected;
    for (i64 i = 0; i < m * n; ++i) {
      double sum = 0;
      for (i64 d = 0; d < k; ++d) sum += as[i / n * k + d] * bs[i % n * k + d];
      expected.push_back(-0.5 * sum + bias[i % n]);
    }
    const HostTensor out = product(a.view(), b.view(), {.alpha = -0.5F, .bias = bias.view()});
    EXPECT_LT(relative_error(out, expected), is_fp8(GetParam()) ? 5e-4 : 2e-4);
  }
}

TEST_P(GemmCpu, SlicesHaveTheBitsOfTheWhole) {
  const auto a = HostTensor::normal(GetParam(), {70, 300}, 1);
  const auto b = HostTensor::normal(GetParam(), {75, 300}, 2);
  HostTensor pieces(f32, {70, 75});
  for (const auto& [row, rows] : {std::pair{0, 1}, {1, 69}}) {
    for (const auto& [column, columns] : {std::pair{0, 3}, {3, 72}}) {
      gemm(slice(a.view(), 0, row, rows), slice(b.view(), 0, column, columns),
           slice(slice(pieces.output(), 0, row, rows), 1, column, columns));
    }
  }
  EXPECT_EQ(pieces.bytes, product(a.view(), b.view()).bytes);
}

TEST_P(GemmCpu, StridesDontChangeBits) {
  constexpr i64 n = 40;
  constexpr i64 k = 160;
  const auto b = HostTensor::normal(GetParam(), {n, k}, 1);
  HostTensor shuffled(GetParam(), {k, n});
  for (i64 i = 0; i < n * k; ++i) shuffled.set((k - 1 - i % k) * n + i / k, b[i]);
  const TensorView transposed(slice(shuffled.view(), 0, k - 1, 1).data, GetParam(), {n, k}, {1, -n});
  EXPECT_EQ(product(transposed, transposed).bytes, product(b.view(), b.view()).bytes);
}

TEST(GemmCpu, IgnoresThreadsAndTheCallersRoundingMode) {
  const auto a = HostTensor::normal(e4m3, {70, 512}, 1);
  const HostTensor expected = product(a.view(), a.view(), {.alpha = 0.3F});
  const int threads = omp_get_max_threads();
  std::fesetround(FE_UPWARD);
  for (const int count : {1, 5}) {
    omp_set_num_threads(count);
    EXPECT_EQ(product(a.view(), a.view(), {.alpha = 0.3F}).bytes, expected.bytes);
  }
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  omp_set_num_threads(threads);
}

TEST(GemmCpu, AppliesScalesAndMixesFp8) {
  const auto a = HostTensor::filled(e4m3, {1, 200}, 1.5F);
  const auto b = HostTensor::filled(e5m2, {1, 200}, -2);
  const auto scale = HostTensor::filled(f32, {}, 0.25F);
  EXPECT_EQ(product({a.view(), scale.view(), Format::fp8_tensor}, b.view(), {.alpha = 3})[0], -450);
  EXPECT_EQ(product(a.view(), {b.view(), scale.view(), Format::fp8_tensor})[0], -150);
  EXPECT_EQ(gemm_output(a.view(), b.view()).dtype, bf16);
}

TEST(GemmCpu, TakesEmptyExtents) {
  const auto bias = HostTensor::normal(f32, {3}, 1);
  const TensorView a(nullptr, bf16, {1, 0});
  const TensorView b(nullptr, bf16, {3, 0});
  EXPECT_EQ(product(a, b, {.bias = bias.view()}).bytes, bias.bytes);
  EXPECT_EQ(product(a, b).bytes, HostTensor::filled(f32, {3}, 0).bytes);
  EXPECT_EQ(product(TensorView(nullptr, bf16, {5, 0, 2, 0}), b).shape, (Dims{5, 0, 2, 3}));
}

TEST(GemmCpu, BroadcastsLeadingDimensions) {
  const auto a = HostTensor::normal(f16, {2, 1, 4, 5, 24}, 1);
  const auto b = HostTensor::normal(f16, {3, 1, 7, 24}, 2);
  HostTensor expected(f32, {2, 3, 4, 5, 7});
  for (i64 i = 0; i < 24; ++i) {
    gemm(TensorView(&a.bytes[(i / 12 * 4 + i % 4) * 5 * 24 * 2], f16, {5, 24}),
         TensorView(&b.bytes[i / 4 % 3 * 7 * 24 * 2], f16, {7, 24}), {&expected.bytes[i * 5 * 7 * 4], f32, {5, 7}});
  }
  EXPECT_EQ(product(a.view(), b.view()).bytes, expected.bytes);
}

TEST(GroupedGemmCpu, ZeroesTheOtherRowsOrLeavesThemAlone) {
  const auto a = HostTensor::normal(bf16, {6, 40}, 1);
  const auto b = HostTensor::normal(bf16, {3, 5, 40}, 2);
  const std::array<int, 4> offsets = {1, 3, 3, 4};
  for (const bool zero_rest : {true, false}) {
    HostTensor out(f32, grouped_gemm_output(a.view(), b.view()).shape);
    grouped_gemm(a.view(), b.view(), {{offsets.data(), DType::i32, {4}}, zero_rest}, out.output());
    HostTensor expected = zero_rest ? HostTensor::filled(f32, {6, 5}, 0) : HostTensor(f32, {6, 5});
    for (const i64 group : {0, 2}) {
      const i64 rows = offsets[group + 1] - offsets[group];
      gemm(slice(a.view(), 0, offsets[group], rows), TensorView(slice(b.view(), 0, group, 1).data, bf16, {5, 40}),
           slice(expected.output(), 0, offsets[group], rows));
    }
    EXPECT_EQ(out.bytes, expected.bytes);
  }
}

TEST(GemmCpu, QuantizesItsResult) {
  const auto a = HostTensor::normal(bf16, {40, 8}, 1);
  GemmOptions options = {.quantize = QuantizeOptions{.format = Format::mxfp4}};
  const OutputSpec data_spec = gemm_output(a.view(), a.view(), options);
  const OutputSpec scale_spec = gemm_out_scales(a.view(), a.view(), options);
  HostTensor data(data_spec.dtype, data_spec.shape);
  HostTensor scales(scale_spec.dtype, scale_spec.shape);
  EXPECT_THAT([&] { gemm(a.view(), a.view(), data.output(), options); }, fails(value, "out_scales is missing"));
  EXPECT_THAT([&] { product(a.view(), a.view(), {.out_scales = scales.output()}); }, fails(value, "without quantize"));
  EXPECT_THAT([&] { gemm_out_scales(a.view(), a.view(), {}); }, fails(value, "quantize is missing"));

  HostTensor expected_data = data;
  HostTensor expected_scales = scales;
  quantize(product(a.view(), a.view()).view(), expected_data.output(), expected_scales.output(),
           {.format = Format::mxfp4});
  options.out_scales = scales.output();
  gemm(a.view(), a.view(), data.output(), options);
  EXPECT_EQ(data.bytes, expected_data.bytes);
  EXPECT_EQ(scales.bytes, expected_scales.bytes);
}

TEST(GemmProblem, MergesLeadingDimensions) {
  const auto merged = [](const Dims& a_shape, const Dims& b_shape) {
    const TensorView a(nullptr, bf16, a_shape);
    const TensorView b(nullptr, bf16, b_shape);
    return ops::gemm::reduce({a, b, {}, {nullptr, bf16, gemm_output(a, b).shape}, {}}).out;
  };
  EXPECT_THAT(merged({2, 3, 5, 8}, {7, 8}).shape, ElementsAre(1, 1, 30, 7));
  EXPECT_THAT(merged({6, 1, 8}, {7, 8}).shape, ElementsAre(1, 1, 6, 7));
  EXPECT_THAT(merged({2, 3, 4, 5, 8}, {2, 3, 4, 7, 8}).shape, ElementsAre(1, 24, 5, 7));
  EXPECT_THAT(merged({2, 3, 5, 8}, {3, 7, 8}).shape, ElementsAre(2, 3, 5, 7));
  EXPECT_THAT(merged({4, 1 << 30, 8}, {7, 8}).shape, ElementsAre(1, 4, 1 << 30, 7));
  EXPECT_THAT([&] { merged({2, 1, 2, 5, 8}, {2, 3, 2, 7, 8}); }, fails(value, "must merge into two"));
  EXPECT_THAT([&] { merged({1 << 16, 1, 1, 8}, {1 << 16, 1 << 16, 7, 8}); }, fails(value, "at most 2^30"));
}

TEST(GemmCpu, RefusesBadInputAndLeavesTheOutputUntouched) {
  const auto a = HostTensor::normal(bf16, {4, 8}, 1);
  HostTensor out(bf16, {4, 4});
  const auto with_b = [&](DType dtype, const Dims& shape, Device device = Device::cpu()) {
    return [=, &a, &out] { gemm(a.view(), TensorView(a.bytes.data(), dtype, shape, device), out.output()); };
  };
  const auto with_bias = [&](const TensorView& bias) {
    return [=, &a, &out] { gemm(a.view(), a.view(), out.output(), {.bias = bias}); };
  };
  const auto with_out = [&](DType dtype, const Dims& strides) {
    return [=, &a, &out] { gemm(a.view(), a.view(), {out.bytes.data(), dtype, {4, 4}, strides}); };
  };

  EXPECT_THAT(with_b(f32, {4, 8}), fails(type, "b has type f32"));
  EXPECT_THAT(with_b(f16, {4, 8}), fails(type, "a has type bf16 and b has type f16"));
  EXPECT_THAT(with_b(bf16, {8}), fails(value, "b has shape [8]; it must be [..., N, K]"));
  EXPECT_THAT(with_b(bf16, {4, 7}), fails(value, "[4, 7]", "the same K"));
  EXPECT_THAT(with_b(bf16, {(1 << 30) + 1, 8}), fails(value, "at most 2^30"));
  EXPECT_THAT(with_b(bf16, {3, 8}), fails(value, "out has shape [4, 4]; it must be [4, 3]"));
  EXPECT_THAT(with_b(bf16, {4, 8}, Device::cuda()), fails(value, "b is on cuda:0"));
  EXPECT_THAT(with_bias({a.bytes.data(), bf16, {5}}), fails(value, "bias has shape [5]; it must be [4]"));
  EXPECT_THAT(with_bias({out.bytes.data(), bf16, {4}}), fails(value, "overlaps bias"));
  EXPECT_THAT(with_out(e4m3, {4, 1}), fails(type, "out has type e4m3"));
  EXPECT_THAT(with_out(bf16, {1, 4}), fails(value, "must have stride 1"));
  EXPECT_THAT(with_out(bf16, {3, 1}), fails(value, "overlap itself"));
  EXPECT_THAT([&] { gemm(out.view(), out.view(), out.output()); }, fails(value, "overlaps a"));
  EXPECT_THAT([] { gemm_output(TensorView(nullptr, f16, {2, 4, 8}), TensorView(nullptr, f16, {3, 4, 8})); },
              fails(value, "must broadcast"));
  EXPECT_TRUE(out.untouched());
}

}  // namespace
}  // namespace samebits
