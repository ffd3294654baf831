#include "ops/repack/repack.h"

#include <gmock/gmock.h>

#include <cstring>
#include <random>

#include "samebits/text.h"
#include "support/gpu_memory.h"
#include "support/layouts.h"

namespace samebits::ops::repack {
namespace {

View4 padded_to_four(const MutableTensorView& tensor) {
  View4 view = {tensor.data, tensor.dtype, {1, 1, 1, 1}, {}};
  for (int axis = -1; axis >= -tensor.rank(); --axis) {
    view.shape[4 + axis] = tensor.shape[axis];
    view.stride[4 + axis] = tensor.strides[axis];
  }
  return view;
}

std::size_t workspace_bytes(const View4& view) {
  runtime::Plan plan(runtime::hopper);
  addressable(view, plan);
  return plan.workspace_bytes();
}

TEST(Repack, CopiesOnlyWhatTheTmaUnitCannotAddress) {
  EXPECT_EQ(workspace_bytes({nullptr, DType::bf16, {2, 3, 5, 7}, {120, 40, 8, 1}}), 0);
  EXPECT_EQ(workspace_bytes({nullptr, DType::bf16, {2, 0, 5, 7}, {105, 35, 7, 1}}), 0);
  EXPECT_EQ(workspace_bytes({nullptr, DType::bf16, {2, 3, 5, 7}, {105, 35, 7, 1}}), 2 * 3 * 5 * 16);
  EXPECT_EQ(workspace_bytes({nullptr, DType::e4m3, {1000, 3, 5, 17}, {0, 85, 17, 1}}), 3 * 5 * 32);
}

TEST(Repack, ListsEachKernelOnce) {
  std::vector<Kernel> kernels;
  runtime::Plan plan(runtime::hopper, &kernels);
  addressable({nullptr, DType::f32, {1, 1, 5, 8}, {0, 0, 8, 1}}, plan);
  for (const DType type : {DType::bf16, DType::f16, DType::e4m3}) {
    addressable({nullptr, type, {1, 1, 5, 7}, {0, 0, 7, 1}}, plan);
  }
  EXPECT_THAT(kernels, testing::ElementsAre(testing::Field(&Kernel::name, "repack_element_bytes.2"),
                                            testing::Field(&Kernel::name, "repack_element_bytes.1")));
}

void expect_faithful_copy(const test::Layout& layout, DType type) {
  constexpr std::byte guard{0xA5};
  constexpr int guard_bytes = 256;
  const int size = size_of(type);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<u8> bytes(layout.span() * size);
  for (u8& byte : bytes) byte = static_cast<u8>(random());
  const test::GpuVector<u8> source(bytes);
  const View4 view = padded_to_four(layout.view(source.data(), type));
  const std::size_t needed = workspace_bytes(view);
  const test::GpuVector<std::byte> workspace(std::vector(needed + guard_bytes, guard));

  const runtime::Gpu gpu(0, nullptr);
  runtime::Plan plan(gpu, {workspace.data(), needed}, 0);
  const View4 copy = addressable(view, plan);
  ASSERT_EQ(plan.workspace_bytes(), needed);
  plan.run();
  ASSERT_EQ(copy.data, needed > 0 ? workspace.data() : view.data);
  if (needed == 0) return;
  EXPECT_TRUE(runtime::tma_can_address(copy));

  const auto dims = [](const i64* values) { return Dims{values[0], values[1], values[2], values[3]}; };
  const std::vector<i64> from = layout.offsets();
  const std::vector<i64> to = test::Layout{dims(copy.shape), dims(copy.stride)}.offsets();
  const std::vector<std::byte> result = workspace.read();
  ASSERT_EQ(from.size(), to.size());
  for (std::size_t i = 0; i < from.size(); ++i) {
    ASSERT_EQ(std::memcmp(&bytes[from[i] * size], &result.at(to[i] * size), size), 0) << "element " << i;
  }
  EXPECT_EQ(std::count(result.end() - guard_bytes, result.end(), guard), guard_bytes);
}

TEST(RepackOnGpu, KeepsEveryElement) {
  if (!test::has_gpu()) GTEST_SKIP() << "no supported GPU";
  for (const DType type : {DType::e4m3, DType::bf16, DType::f32}) {
    for (const test::Layout& layout : test::layouts()) {
      SCOPED_TRACE(concat(type, ", shape ", layout.shape, ", strides ", layout.strides));
      if (layout.shape.rank() <= 4) expect_faithful_copy(layout, type);
    }
  }
}

}  // namespace
}  // namespace samebits::ops::repack
