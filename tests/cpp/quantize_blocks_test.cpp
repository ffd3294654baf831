// The block-scaled formats with strided outputs, negative strides and a limit on SMs. Their arithmetic is compared with
// an oracle in tests/python/test_quantize_blocks.py.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <list>
#include <random>

#include "cpu/formats.h"
#include "samebits/quantize.h"
#include "samebits/text.h"
#include "support/gpu_memory.h"
#include "support/layouts.h"
#include "support/refusal.h"

namespace samebits {
namespace {

using DType::bf16, DType::e4m3, DType::f16, DType::f32, DType::uint8;
using test::fails;
using test::Layout;
using Bytes = std::vector<u8>;

constexpr u8 guard = 0xA5;

enum class Order : u8 { dense, padded, transposed, reversed };

/// Padded rows stay aligned for vectors.
Layout lay_out(const Dims& shape, Order order) {
  Layout layout = {shape, shape, 32};
  i64 step = 1;
  for (int i = 0; i < shape.rank(); ++i) {
    const int axis = order == Order::transposed ? i : shape.rank() - 1 - i;
    layout.strides[axis] = order == Order::reversed ? -step : step;
    if (order == Order::reversed) layout.origin += step * (shape[axis] - 1);
    step *= order == Order::padded ? round_up<i64>(shape[axis] + 1, i == 0 ? 16 : 1) : shape[axis];
  }
  return layout;
}

/// A tensor with guards before it, after it and in its gaps.
struct Guarded {
  DType type;
  Layout layout;
  Bytes bytes = Bytes((layout.span() + 32) * size_of(type), guard);

  Guarded(const OutputSpec& spec, Order order) : type(spec.dtype), layout(lay_out(spec.shape, order)) {}

  /// The same elements in another order, among fresh guards.
  [[nodiscard]] Guarded in(Order order) const {
    Guarded copy({layout.shape, type}, order);
    const std::vector<i64> from = layout.offsets();
    const std::vector<i64> to = copy.layout.offsets();
    const int size = size_of(type);
    for (std::size_t i = 0; i < from.size(); ++i) std::memcpy(&copy.bytes[to[i] * size], &bytes[from[i] * size], size);
    return copy;
  }
};

void expect_same(const Guarded& actual, const Guarded& expected, const char* name) {
  const auto [got, wanted] = std::ranges::mismatch(actual.bytes, expected.bytes);
  if (got == actual.bytes.end()) return;
  ADD_FAILURE() << concat(name, " with strides ", actual.layout.strides, " first differs at offset ",
                          (got - actual.bytes.begin()) / size_of(actual.type) - actual.layout.origin, ": byte ",
                          int{*got}, ", expected ", int{*wanted}, "; a guard is ", int{guard});
}

/// Lends tensors to a device until `fetch`.
class Loan {
 public:
  explicit Loan(Device device) : device_(device) {}

  MutableTensorView operator()(Guarded& tensor) {
    if (!device_.is_cuda()) return tensor.layout.view(tensor.bytes.data(), tensor.type);
    return tensor.layout.view(copies_.emplace_back(&tensor, tensor.bytes).second.data(), tensor.type, device_);
  }

  void fetch() {
    for (const auto& [tensor, copy] : copies_) tensor->bytes = copy.read();
  }

 private:
  Device device_;
  std::list<std::pair<Guarded*, test::GpuVector<u8>>> copies_;
};

struct RoundTrip {
  Guarded data;
  Guarded scale;
  Guarded values;
};

/// Quantizes `x`, and dequantizes the result. Everything is in the same order.
RoundTrip round_trip(const Guarded& original, QuantizeOptions options, DType out, Order order, Device device,
                     int max_sms) {
  Guarded x = original.in(order);
  Loan lend(device);
  const TensorView x_view = lend(x);
  const QuantizeOutput spec = quantize_output(x_view, options);
  RoundTrip result = {{spec.data, order}, {spec.scale, order}, {{x_view.shape, out}, order}};
  Guarded global_scale({{}, f32}, Order::dense);
  Guarded workspace({{1024}, uint8}, Order::dense);
  if (spec.global_scale) options.global_scale = lend(global_scale);

  const MutableTensorView data = lend(result.data);
  const MutableTensorView scale = lend(result.scale);
  const Execution execution = {.workspace = {lend(workspace).data, 1024}, .max_sms = max_sms};
  quantize(x_view, data, scale, options, execution);
  dequantize({data, scale, options.format, options.axis, options.global_scale}, lend(result.values), execution);
  lend.fetch();
  return result;
}

Guarded random_values(const Dims& shape) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal;
  Guarded x({shape, bf16}, Order::dense);
  for (const i64 offset : x.layout.offsets())
    cpu::store(x.bytes.data(), bf16, offset, normal(random) * std::exp2(normal(random)));
  cpu::store(x.bytes.data(), bf16, x.layout.origin + 5, NAN);
  return x;
}

/// Dense FP32 values in another type.
Guarded rounded(const Guarded& values, DType type) {
  Guarded result({values.layout.shape, type}, Order::dense);
  for (const i64 offset : values.layout.offsets()) {
    cpu::store(result.bytes.data(), type, offset, cpu::load(values.bytes.data(), f32, offset));
  }
  return result;
}

/// Every order and type must agree with dense FP32 on the CPU.
void check_layouts(Format format, Device device) {
  int turn = 0;
  for (const Dims& shape : {Dims{2, 128, 128}, Dims{2, 134, 138}, Dims{2, 70, 2, 24}}) {
    const Guarded x = random_values(shape);
    for (const int axis : {-1, format == Format::fp8_128x128 ? -2 : 1}) {
      const QuantizeOptions options = {.format = format, .axis = axis};
      const RoundTrip expected = round_trip(x, options, f32, Order::dense, Device::cpu(), 0);
      for (const Order order : {Order::dense, Order::padded, Order::transposed, Order::reversed}) {
        const DType out = order == Order::dense ? bf16 : std::array{bf16, f16, f32}[turn % 3];
        const int max_sms = turn++ % 5 == 0 ? 1 : 0;
        SCOPED_TRACE(concat("shape ", shape, ", axis ", axis, ", to ", out, ", max_sms ", max_sms));
        const RoundTrip result = round_trip(x, options, out, order, device, max_sms);
        expect_same(result.scale, expected.scale.in(order), "scale");
        expect_same(result.data, expected.data.in(order), "data");
        expect_same(result.values, rounded(expected.values, out).in(order), "values");
      }
    }
  }
}

class Blocks : public testing::TestWithParam<Format> {};

TEST_P(Blocks, AgreeInEveryLayout) { check_layouts(GetParam(), Device::cpu()); }

TEST_P(Blocks, OnGpuAgreeWithTheCpuInEveryLayout) {
  if (!test::has_gpu()) GTEST_SKIP() << "no supported GPU";
  check_layouts(GetParam(), Device::cuda());
}

INSTANTIATE_TEST_SUITE_P(Quantize, Blocks,
                         testing::Values(Format::fp8_row, Format::fp8_1x128, Format::fp8_128x128, Format::mxfp8,
                                         Format::mxfp4, Format::nvfp4),
                         [](const auto& info) { return name_of(info.param); });

TEST(QuantizeBlocks, AGivenGlobalScaleMayBeItsOwnOutput) {
  const std::array x = {12.0F, -4.0F};
  float global_scale = 0.5F;
  u8 data = 0;
  u8 scale = 0;
  const MutableTensorView global(&global_scale, f32, {});
  quantize({x.data(), f32, {2}}, {&data, uint8, {1}}, {&scale, e4m3, {1}},
           {.format = Format::nvfp4, .scale = TensorView(global), .global_scale = global});
  EXPECT_EQ(global_scale, 0.5F);
  EXPECT_EQ(cpu::widen(e4m3, scale), 4);
  EXPECT_EQ(data, 0xC7);
}

TEST(QuantizeBlocks, RefuseBadInputAndWriteNothing) {
  using enum Error::Kind;
  using enum Format;
  std::vector<float> values(80, 1.0F);
  Bytes bytes(96, guard);
  float global_scale = -1;
  const MutableTensorView x(values.data(), f32, {2, 40});
  const MutableTensorView fp8(bytes.data(), e4m3, {2, 40});
  const MutableTensorView fp4(bytes.data(), uint8, {2, 20});
  const MutableTensorView mx(&bytes[80], uint8, {2, 2});
  const MutableTensorView nv(&bytes[80], e4m3, {2, 3});
  const MutableTensorView global(&global_scale, f32, {});
  const auto quantizing = [&](const MutableTensorView& data, const MutableTensorView& scale,
                              const QuantizeOptions& options) { return [=] { quantize(x, data, scale, options); }; };

  EXPECT_THAT(quantizing(fp4, mx, {.format = mxfp8}), fails(type, "data has type uint8", "mxfp8"));
  EXPECT_THAT(quantizing({fp4.data, uint8, {2, 40}}, mx, {.format = mxfp4}), fails(value, "data", "[2, 20]"));
  EXPECT_THAT(quantizing(fp8, nv, {.format = mxfp8}), fails(type, "scale has type e4m3", "uint8 or e8m0"));
  EXPECT_THAT(quantizing(fp8, mx, {.format = mxfp8, .axis = 0}), fails(value, "scale has shape [2, 2]", "[1, 40]"));
  EXPECT_THAT(quantizing(fp8, {fp8.data, uint8, {2, 2}}, {.format = mxfp8}), fails(value, "scale", "overlaps data"));
  EXPECT_THAT(quantizing(fp4, nv, {.format = nvfp4}), fails(value, "global_scale is missing"));
  EXPECT_THAT(quantizing(fp4, mx, {.format = mxfp4, .global_scale = global}), fails(value, "global_scale is given"));
  EXPECT_THAT(quantizing(fp4, nv, {.format = nvfp4, .global_scale = MutableTensorView(x.data, f32, {})}),
              fails(value, "global_scale", "overlaps x"));
  EXPECT_THAT(quantizing(fp8, mx, {.format = Format{9}}), fails(value, "format is 9"));
  EXPECT_THAT([&] { dequantize({fp4, mx, mxfp4}, {x.data, f32, {2, 20}}); }, fails(value, "out", "[2, 40]"));
  EXPECT_THAT([&] { dequantize({fp4, nv, nvfp4, -1, TensorView(x.data, f32, {})}, x); },
              fails(value, "out", "overlaps global_scale"));

  EXPECT_THAT(values, testing::Each(1.0F));
  EXPECT_THAT(bytes, testing::Each(guard));
  EXPECT_EQ(global_scale, -1);
}

}  // namespace
}  // namespace samebits
