#include "common/checks.h"

#include <gmock/gmock.h>

#include <array>
#include <limits>
#include <random>
#include <set>
#include <utility>

#include "common/overlap.h"
#include "samebits/text.h"
#include "support/layouts.h"
#include "support/refusal.h"

namespace samebits::check {
namespace {

using DType::bf16, DType::f16, DType::f32, DType::e4m3;
using test::fails;
using test::Layout;
using enum Error::Kind;

/// No check reads memory, so any address will do.
void* at(u64 offset) { return reinterpret_cast<void*>(0x100000 + offset); }  // NOLINT(performance-no-int-to-ptr)

auto checking(const TensorView& view, Device device = Device::cpu()) {
  return [=] { tensor({"x", view}, {bf16, f16, f32}, device); };
}

auto writing(const TensorView& out, const TensorView& input) {
  return [=] {
    Footprint memory;
    memory.reads({"x", input});
    memory.writes({"out", out});
  };
}

TEST(Checks, RefuseMalformedViews) {
  constexpr i64 huge = i64{1} << 40;
  EXPECT_THAT(checking({at(0), DType::i32, {2}}), fails(type, "x has type i32; it must be bf16, f16 or f32"));
  EXPECT_THAT(checking({at(0), DType{99}, {2}}), fails(type, "x has type unknown"));
  EXPECT_THAT(checking({at(0), f32, {2, -1}}), fails(value, "x has shape [2, -1]", "negative"));
  EXPECT_THAT(checking({at(0), f32, {huge, huge}}), fails(value, "2^56"));
  EXPECT_THAT(checking({at(0), f32, {0, huge, huge}}), fails(value, "2^56"));
  EXPECT_THAT(checking({at(0), f32, {2, 3}, Dims{1}}), fails(value, "strides [1]"));
  EXPECT_THAT(checking({at(0), f32, {huge}, Dims{huge}}), fails(value, "must span"));
  EXPECT_THAT(checking({at(0), f32, {2}, Dims{std::numeric_limits<i64>::min()}}), fails(value, "must span"));
  EXPECT_THAT(checking({at(0), f32, {2}}, Device::cuda(1)), fails(value, "x is on cpu; it must be on cuda:1"));
  EXPECT_THAT(checking({at(0), f32, {2}, Device::cuda(-1)}, Device::cuda(-1)), fails(value, "index -1"));
  EXPECT_NO_THROW(checking({at(0), f32, {1, 2}, {std::numeric_limits<i64>::max(), -huge}})());
}

TEST(Checks, MatchFormatsAndScales) {
  const TensorView data(at(0), e4m3, {4});
  const TensorView scale(at(64), f32, {1, 1});
  const auto checking = [](const Operand& x) { return [=] { operand("x", x, Device::cpu()); }; };
  Operand unscaled = data;
  unscaled.format = Format::fp8_tensor;

  EXPECT_EQ(operand("x", data, Device::cpu()), nullptr);
  EXPECT_EQ(operand("x", {data, scale, Format::fp8_tensor}, Device::cpu()), scale.data);
  EXPECT_THAT(checking(unscaled), fails(value, "x has no scale"));
  EXPECT_THAT(checking({data, scale, Format::plain}), fails(value, "plain and a scale"));
  EXPECT_THAT(checking({data, scale, Format{9}}), fails(value, "x has format 9"));
  EXPECT_THAT(checking({{at(0), bf16, {4}}, scale, Format::fp8_tensor}), fails(type, "x has type bf16"));
  EXPECT_THAT(checking({data, {at(64), f16, {1}}, Format::fp8_tensor}), fails(type, "x.scale has type f16"));
  EXPECT_THAT(checking({data, {at(64), f32, {2}}, Format::fp8_tensor}), fails(value, "x.scale has shape [2]"));
}

TEST(Checks, RefuseBadPointersUnlessTheViewIsEmpty) {
  const TensorView out(at(0), f32, {4});
  EXPECT_THAT(writing(out, {nullptr, f32, {4}}), fails(value, "x has shape [4] and null data"));
  EXPECT_THAT(writing(out, {at(66), f32, {4}}), fails(value, "x is at 0x100042", "aligned to 4 bytes"));
  EXPECT_NO_THROW(writing({nullptr, f32, {0, 4}, {0, 0}}, {at(1), f32, {0}})());
}

TEST(Checks, AcceptInterleavedSlicesOfOneBuffer) {
  constexpr i64 rows = 1 << 24;
  const TensorView left(at(0), bf16, {rows, 64}, {192, 1});
  EXPECT_NO_THROW(writing({at(128), f32, {rows, 64}, {96, 1}}, left)());
  EXPECT_NO_THROW(writing({at(128), bf16, {rows / 3, 128}, {576, 1}}, left)());
  EXPECT_NO_THROW(writing({at(2), bf16, {rows}, Dims{2}}, {at(0), bf16, {rows}, Dims{2}})());
  EXPECT_THAT(writing({at(126), bf16, {rows, 64}, {192, 1}}, left), fails(value, "out at 0x10007e overlaps x"));
  EXPECT_THAT(writing({at(128), bf16, {rows, 64}, {193, 1}}, left), fails(value, "overlaps x"));
  EXPECT_THAT(writing({at(128), bf16, {2, 64}, {0, 1}}, left), fails(value, "must not overlap itself"));
}

TEST(Checks, DecideOverlapAsBruteForceDoes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto between = [&](i64 low, i64 high) { return std::uniform_int_distribution<i64>(low, high)(random); };
  const auto draw = [&] {
    const DType dtype = std::array{e4m3, bf16, f32}[between(0, 2)];
    Layout layout = {{}, {}, between(0, 24)};
    for (i64 rank = between(0, 4); rank > 0; --rank) {
      layout.shape.push_back(between(1, 4));
      layout.strides.push_back(between(-20, 20));
    }
    std::multiset<i64> bytes;
    for (const i64 offset : layout.offsets()) {
      for (int byte = 0; byte < size_of(dtype); ++byte) bytes.insert(offset * size_of(dtype) + byte);
    }
    return std::pair{TensorView(at(layout.origin * size_of(dtype)), dtype, layout.shape, layout.strides), bytes};
  };

  for (int trial = 0; trial < 20000; ++trial) {
    const auto [a, a_bytes] = draw();
    const auto [b, b_bytes] = draw();
    bool repeats = false;
    bool shared = false;
    for (const i64 byte : a_bytes) {
      repeats = repeats || a_bytes.count(byte) > 1;
      shared = shared || b_bytes.contains(byte);
    }
    ASSERT_EQ(may_overlap_itself({"a", a}), repeats) << a.shape << a.strides;
    ASSERT_EQ(may_overlap({"a", a}, {"b", b}), shared) << "trial " << trial;
    ASSERT_EQ(testing::Value(writing(a, b), fails(value, "overlap")), repeats || shared) << "trial " << trial;
  }
}

TEST(Checks, HoldTheWorkspaceToWhatTheCallNeeds) {
  const TensorView input(at(256), f32, {4});
  Footprint memory;
  memory.reads({"x", input});
  const auto running = [&](const Execution& execution, std::size_t needed) {
    return [=, &memory] { memory.uses(execution.workspace, needed); };
  };

  EXPECT_NO_THROW(running({}, 0)());
  EXPECT_NO_THROW(running({.workspace = {at(0), 1024}}, 256)());
  EXPECT_THAT(running({.workspace = {at(0), 1024}}, 257), fails(value, "workspace at 0x100000 overlaps x"));
  EXPECT_THAT(running({.workspace = {at(0), 16}}, 32), fails(value, "workspace has 16 bytes; this call needs 32"));
  EXPECT_THAT(running({.workspace = {at(8), 32}}, 32), fails(value, "aligned to 16"));
  EXPECT_THAT(running({.workspace = {nullptr, 32}}, 32), fails(value, "workspace is null"));
}

}  // namespace
}  // namespace samebits::check
