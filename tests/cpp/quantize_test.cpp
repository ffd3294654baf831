#include "samebits/quantize.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <ranges>

#include "cpu/formats.h"
#include "samebits/text.h"
#include "support/gpu_memory.h"
#include "support/layouts.h"
#include "support/refusal.h"

namespace samebits {
namespace {

using DType::bf16, DType::e4m3, DType::e5m2, DType::f16, DType::f32, DType::i32;
using test::fails;
using test::GpuVector;
using test::Layout;
using testing::ElementsAre;
using Bytes = std::vector<u8>;

constexpr float inf = std::numeric_limits<float>::infinity();
constexpr float nan = std::numeric_limits<float>::quiet_NaN();
constexpr u8 guard = 0xA5;

// The oracle: the formats as their definition gives them, and a search for the nearest value.

u8 largest_code(DType type) { return type == e4m3 ? 0x7E : 0x7B; }

double value_of(DType type, int code) {
  const int steps = type == e4m3 ? 8 : 4;
  const int least_exponent = type == e4m3 ? -9 : -16;
  const int binade = code / steps;
  return binade == 0 ? std::ldexp(code, least_exponent) : std::ldexp(steps + code % steps, least_exponent + binade - 1);
}

u8 nearest_code(DType type, float value) {
  if (std::isnan(value)) return 0x7F;
  const int code = *std::ranges::partition_point(std::views::iota(0, int{largest_code(type)} + 1), [&](int below) {
    const double middle = (value_of(type, below) + value_of(type, below + 1)) / 2;
    return below < largest_code(type) && (std::abs(value) > middle || (std::abs(value) == middle && below % 2 == 1));
  });
  return code | (std::signbit(value) ? 0x80 : 0);
}

/// A call's arguments. `x` holds the elements of `from`, with any gaps.
struct Call {
  DType type = f32;
  Bytes x;
  Layout from;
  Layout to;
  DType element = e4m3;
  QuantizeOptions options = {};
};

struct Result {
  Bytes data;
  u32 scale_bits = 0;

  [[nodiscard]] float scale() const { return std::bit_cast<float>(scale_bits); }
  friend bool operator==(const Result&, const Result&) = default;
};

Call call_of(const std::vector<float>& values, DType type = f32, DType element = e4m3) {
  const Layout dense = test::dense({std::ssize(values)});
  Call call = {type, Bytes(values.size() * size_of(type)), dense, dense, element};
  for (i64 i = 0; i < std::ssize(values); ++i) cpu::store(call.x.data(), type, i, values[i]);
  return call;
}

/// Normal values, among gaps that hold a larger one.
Call random_call(const Layout& from, const Layout& to, DType type, DType element) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal;
  std::vector<float> values(from.span(), 1000.0F);
  for (const i64 offset : from.offsets()) values[offset] = normal(random);
  return {type, call_of(values, type).x, from, to, element};
}

/// Every 16-bit code, which as FP32 is every exponent and many fractions.
Call every_code(DType type, DType element, float scale) {
  Call call = call_of(std::vector<float>(65536), type, element);
  for (u32 code = 0; code < 65536; ++code) {
    const u32 bits = code << 16 | code;
    std::memcpy(&call.x[static_cast<std::size_t>(code) * size_of(type)], &bits, size_of(type));
  }
  if (scale != 0) call.options.scale = scale;
  return call;
}

Result on_cpu(const Call& call) {
  Result result = {Bytes(call.to.span(), guard)};
  quantize(call.from.view(call.x.data(), call.type), call.to.view(result.data.data(), call.element),
           {&result.scale_bits, f32, {1}}, call.options);
  return result;
}

Result on_gpu(const Call& call, int max_sms = 0) {
  const GpuVector<u8> x(call.x);
  const GpuVector<u8> data(Bytes(call.to.span(), guard));
  const GpuVector<u32> scale({0});
  const auto x_view = call.from.view(x.data(), call.type, Device::cuda());
  const auto data_view = call.to.view(data.data(), call.element, Device::cuda());
  const GpuVector<u8> workspace(Bytes(quantize_workspace_bytes(x_view, data_view, call.options), 0x7E));
  quantize(x_view, data_view, {scale.data(), f32, {1}, Device::cuda()}, call.options,
           {.workspace = {workspace.data(), workspace.bytes()}, .max_sms = max_sms});
  return {data.read(), scale.read()[0]};
}

Result oracle(const Call& call) {
  const std::vector<i64> from = call.from.offsets();
  const std::vector<i64> to = call.to.offsets();
  const auto x = [&](std::size_t i) { return cpu::load(call.x.data(), call.type, from[i]); };
  float amax = 0;
  for (std::size_t i = 0; i < from.size(); ++i) amax = std::isfinite(x(i)) ? std::max(amax, std::abs(x(i))) : amax;
  float scale = amax > 0 ? amax / static_cast<float>(value_of(call.element, largest_code(call.element))) : 1;
  if (const auto* given = std::get_if<float>(&call.options.scale)) scale = *given;

  Result result = {Bytes(call.to.span(), guard), std::bit_cast<u32>(scale)};
  for (std::size_t i = 0; i < from.size(); ++i) result.data[to[i]] = nearest_code(call.element, x(i) / scale);
  return result;
}

/// Calls `check` on every code and on every layout, for each pair of types.
void for_each_call(const auto& check) {
  for (const DType type : {bf16, f16, f32}) {
    for (const DType element : {e4m3, e5m2}) {
      SCOPED_TRACE(concat(type, " to ", element));
      for (const float scale : {0.0F, 1.0F, 0.37F, 0x1p-130F}) {
        SCOPED_TRACE(scale);
        check(every_code(type, element, scale));
      }
      for (const Layout& layout : test::layouts()) {
        SCOPED_TRACE(concat("shape ", layout.shape, ", strides ", layout.strides));
        check(random_call(layout, test::dense(layout.shape), type, element));
        if (!layout.broadcasts()) check(random_call(test::dense(layout.shape), layout, type, element));
      }
    }
  }
}

TEST(Quantize, MatchesTheOracle) {
  for_each_call([](const Call& call) { EXPECT_TRUE(on_cpu(call) == oracle(call)); });
}

TEST(Quantize, MeasuresOnlyFiniteValues) {
  const Result result = on_cpu(call_of({nan, -nan, inf, -inf, -896, 2, -0.0F}));
  EXPECT_EQ(result.scale(), 2);
  EXPECT_THAT(result.data, ElementsAre(0x7F, 0x7F, 0x7E, 0xFE, 0xFE, 0x38, 0x80));
}

TEST(Quantize, TheScaleIsNeverZeroOrSubnormal) {
  EXPECT_EQ(on_cpu(call_of({})).scale(), 1);
  EXPECT_EQ(on_cpu(call_of({0, nan, inf})).scale(), 1);
  const Result tiny = on_cpu(call_of({0x1p-127F}));
  EXPECT_EQ(tiny.scale(), 0x1p-126F);
  EXPECT_THAT(tiny.data, ElementsAre(nearest_code(e4m3, 0.5F)));
}

TEST(Quantize, AGivenScaleMayBeATensorAndItsOwnOutput) {
  Call call = call_of({4, -8});
  float scale = 4;
  call.options.scale = TensorView(&scale, f32, {1});
  EXPECT_EQ(on_cpu(call), (Result{{0x38, 0xC0}, std::bit_cast<u32>(scale)}));

  Bytes data(2);
  quantize({call.x.data(), f32, {2}}, {data.data(), e4m3, {2}}, {&scale, f32, {1}}, call.options);
  EXPECT_THAT(data, ElementsAre(0x38, 0xC0));
  EXPECT_EQ(scale, 4);
}

TEST(Quantize, AnswersQueriesWithoutData) {
  const TensorView x(nullptr, f16, {3, 5}, Device::cuda());
  const MutableTensorView data(nullptr, e5m2, {3, 5}, Device::cuda());
  EXPECT_THAT(quantize_output(x).data, testing::FieldsAre(x.shape, e4m3));
  EXPECT_THAT(quantize_output(x).scale, testing::FieldsAre(Dims(), f32));
  EXPECT_EQ(quantize_workspace_bytes(x, data), 1024);
  EXPECT_EQ(quantize_workspace_bytes(x, data, {.scale = 2.0F}), 0);
  EXPECT_EQ(quantize_kernels(x, data).size(), 2);
  EXPECT_EQ(quantize_kernels(x, data, {.scale = 2.0F}).size(), 1);
}

TEST(Quantize, RefusesBadInputAndWritesNothing) {
  using enum Error::Kind;
  std::vector<float> values(6, 1.0F);
  Bytes bytes(6, guard);
  float scale_value = -1;
  const MutableTensorView x(values.data(), f32, {2, 3});
  const MutableTensorView data(bytes.data(), e4m3, {2, 3});
  const MutableTensorView scale(&scale_value, f32, {1});
  const auto on_cuda = [](MutableTensorView view) {
    view.device = Device::cuda();
    return view;
  };

  EXPECT_THAT([&] { quantize({x.data, i32, {2, 3}}, data, scale); }, fails(type, "x has type i32"));
  EXPECT_THAT([&] { quantize(x, {data.data, f16, {2, 3}}, scale); }, fails(type, "data has type f16"));
  EXPECT_THAT([&] { quantize(x, {data.data, e4m3, {3, 2}}, scale); }, fails(value, "data", "[3, 2]", "[2, 3]"));
  EXPECT_THAT([&] { quantize(x, {data.data, e4m3, {2, 3}, {0, 1}}, scale); }, fails(value, "data", "overlap itself"));
  EXPECT_THAT([&] { quantize(x, {x.data, e4m3, {2, 3}}, scale); }, fails(value, "data", "overlaps x"));
  EXPECT_THAT([&] { quantize(x, on_cuda(data), scale); }, fails(value, "data is on cuda:0"));
  EXPECT_THAT([&] { quantize(x, data, {scale.data, f32, {2}}); }, fails(value, "scale has shape [2]"));
  EXPECT_THAT([&] { quantize(x, data, {x.data, f32, {1}}); }, fails(value, "scale", "overlaps x"));
  EXPECT_THAT([&] { quantize(x, data, scale, {.format = Format::plain}); }, fails(value, "format is plain"));
  EXPECT_THAT([&] { quantize(x, data, scale, {.axis = 2}); }, fails(value, "axis is 2", "-2 to 1"));
  for (const float given : {0.0F, -1.0F, inf, nan}) {
    EXPECT_THAT([&] { quantize(x, data, scale, {.scale = given}); }, fails(value, "scale", "positive and finite"));
  }
  EXPECT_THAT([&] { dequantize(data, x); }, fails(value, "x has format plain"));
  const Operand quantized(data, scale, Format::fp8_tensor);
  EXPECT_THAT([&] { dequantize(quantized, {x.data, i32, {2, 3}}); }, fails(type, "out has type i32"));
  EXPECT_THAT([&] { dequantize(quantized, {x.data, f32, {6}}); }, fails(value, "out has shape [6]"));

  EXPECT_THAT(values, testing::Each(1.0F));
  EXPECT_THAT(bytes, testing::Each(guard));
  EXPECT_EQ(scale_value, -1);
}

Bytes counting_bytes(i64 count) {
  Bytes codes(count);
  std::iota(codes.begin(), codes.end(), 0);
  return codes;
}

TEST(Dequantize, MultipliesEveryCodeByTheScale) {
  const Bytes codes = counting_bytes(256);
  const float scale = 0.37F;
  for (const DType element : {e4m3, e5m2}) {
    std::vector<u32> out(256);
    dequantize({{codes.data(), element, {256}}, {&scale, f32, {1}}, Format::fp8_tensor}, {out.data(), f32, {256}});
    for (int code = 0; code < 256; ++code) {
      const int magnitude = code & 0x7F;
      const bool infinite = element == e5m2 && magnitude == 0x7C;
      const float value = infinite ? inf : static_cast<float>(value_of(element, magnitude)) * scale;
      const bool is_nan = magnitude > largest_code(element) && !infinite;
      EXPECT_EQ(out[code], is_nan ? 0x7FFFFFFF : std::bit_cast<u32>(code < 0x80 ? value : -value)) << code;
    }
  }
}

TEST(Dequantize, RoundsTheProductTo16Bits) {
  const Bytes codes = counting_bytes(256);
  const float scale = 200.37F;  // some products overflow FP16
  const Operand x({codes.data(), e4m3, {256}}, {&scale, f32, {1}}, Format::fp8_tensor);
  for (const DType type : {bf16, f16}) {
    std::vector<u16> out(256);
    dequantize(x, {out.data(), type, {256}});
    for (int code = 0; code < 256; ++code)
      EXPECT_EQ(out[code], cpu::encode(type, cpu::widen(e4m3, code) * scale)) << code;
  }
}

class QuantizeOnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!test::has_gpu()) GTEST_SKIP() << "no supported GPU";
  }
};

// This comes first, so that its kernels are loaded while the stream is capturing.
TEST_F(QuantizeOnGpu, AColdCallCanBeCaptured) {
  const Call call = random_call(test::dense({70000}), test::dense({70000}), f16, e5m2);
  const GpuVector<u8> x(call.x);
  const GpuVector<u8> data(Bytes(70000, guard));
  const GpuVector<u32> scale({0});
  const GpuVector<u8> workspace(Bytes(1024, 0x7E));
  const Device cuda = Device::cuda();

  const runtime::Gpu context(0, nullptr);
  const test::ExtraCalls calls;
  Stream stream = nullptr;
  void* graph = nullptr;
  void* executable = nullptr;
  calls.create_stream(&stream, 0);
  calls.begin_capture(stream, runtime::cu::CaptureMode::global);
  quantize({x.data(), f16, {70000}, cuda}, {data.data(), e5m2, {70000}, cuda}, {scale.data(), f32, {1}, cuda}, {},
           {.stream = stream, .workspace = {workspace.data(), workspace.bytes()}});
  calls.end_capture(stream, &graph);
  EXPECT_EQ(scale.read()[0], 0);

  calls.instantiate_graph(&executable, graph, 0);
  calls.launch_graph(executable, stream);
  synchronize(cuda, stream);
  EXPECT_TRUE((Result{data.read(), scale.read()[0]}) == on_cpu(call));
}

TEST_F(QuantizeOnGpu, ReturnsTheCpusBits) {
  for_each_call([](const Call& call) { EXPECT_TRUE(on_gpu(call) == on_cpu(call)); });
  for (const Call& call : {call_of({0, nan, inf}), call_of({0x1p-127F})}) EXPECT_EQ(on_gpu(call), on_cpu(call));
}

TEST_F(QuantizeOnGpu, GivesTheSameBitsOnAnyNumberOfSms) {
  const Layout large = test::dense({5'000'003});
  const Call call = random_call(large, large, bf16, e4m3);
  const Result expected = on_cpu(call);
  for (const int max_sms : {0, 1, 7}) EXPECT_TRUE(on_gpu(call, max_sms) == expected) << max_sms;
}

TEST_F(QuantizeOnGpu, DequantizesToTheCpusBits) {
  const float scale = 0x1.7p-120F;  // some products are subnormal
  const GpuVector<float> gpu_scale({scale});
  for (const auto& [element, type] : {std::pair{e4m3, f32}, {e5m2, f32}, {e4m3, bf16}, {e5m2, f16}}) {
    for (const Layout& layout : test::layouts()) {
      const Layout dense = test::dense(layout.shape);
      const Bytes codes = counting_bytes(layout.span());
      std::vector<u32> expected(dense.span());
      const GpuVector<u8> gpu_codes(codes);
      const GpuVector<u32> out(expected);
      const Device cuda = Device::cuda();
      dequantize({layout.view(codes.data(), element), {&scale, f32, {1}}, Format::fp8_tensor},
                 dense.view(expected.data(), type));
      dequantize({layout.view(gpu_codes.data(), element, cuda), {gpu_scale.data(), f32, {1}, cuda}, Format::fp8_tensor},
                 dense.view(out.data(), type, cuda));
      EXPECT_TRUE(out.read() == expected) << concat(element, " to ", type, layout.shape, layout.strides);
    }
  }
}

}  // namespace
}  // namespace samebits
