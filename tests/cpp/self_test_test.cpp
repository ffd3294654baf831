// The self-test's trials, and how it judges a result. runtime_test.cpp has when it runs, and what it remembers.
#include <gmock/gmock.h>

#include <cmath>

#include "cpu/formats.h"
#include "samebits/samebits.h"
#include "self_test/trials.h"
#include "support/gpu_memory.h"

namespace samebits::trials {
namespace {

using testing::HasSubstr;

TEST(Trials, EachCallsItsOperatorAndRepeats) {
  for (const Trial& trial : all()) {
    Tensors first;
    Tensors second;
    const Call call = trial.call(first);
    EXPECT_EQ(call.name(), trial.name);
    call.run();
    const Call again = trial.call(second);
    EXPECT_NE(second.difference(first, trial.tolerance), "") << trial.name << " would pass without running";
    again.run();
    EXPECT_EQ(second.difference(first, 0), "") << trial.name;
  }
}

TEST(Trials, EachLeavesRoomForItsWorkspaceOnAnyGpu) {
  for (const Trial& trial : all()) {
    Tensors tensors(Device::cuda(), reinterpret_cast<void*>(u64{1} << 32));
    const Call call = trial.call(tensors);
    EXPECT_LE(call.workspace_bytes(), tensors.workspace().bytes) << trial.name;
  }
}

// A trial that is refused would stop the calls of its operator that are not.
TEST(Trials, EachRunsWhereverItsOperatorDoes) {
  for (const ArchitectureInfo& arch : architectures()) {
    std::vector<std::string_view> refused;
    for (const Trial& trial : all()) {
      Tensors tensors(Device::cuda(), reinterpret_cast<void*>(u64{1} << 32));
      if (!trial.call(tensors).refusal(arch.name).empty()) refused.push_back(trial.name);
    }
    if (arch.portable || arch.tested) {
      EXPECT_THAT(refused, testing::IsEmpty()) << arch.name;
    } else {
      // The tcgen05 kernels lack the first, and keep no pre-activation for the second.
      EXPECT_THAT(refused, testing::IsSubsetOf({"grouped_gemm_weight_backward", "moe_backward"})) << arch.name;
    }
  }
}

TEST(Trials, AllPassOnTheGpu) {
  if (!test::has_gpu()) GTEST_SKIP() << "no supported GPU";
  for (const std::string_view name : self_test_operators()) EXPECT_NO_THROW(self_test(name)) << name;
}

TEST(Tensors, ProductsOfRandomValuesAreSummedExactly) {
  constexpr i64 size = 16;
  constexpr i64 length = 256;
  Tensors tensors;
  const TensorView x = tensors.random({size, length});
  const MutableTensorView out = tensors.output({size, size}, DType::f32);
  gemm(x, x, out);
  for (i64 i = 0; i < size * size; ++i) {
    double sum = 0;
    for (i64 k = 0; k < length; ++k) {
      sum += cpu::load(x.data, x.dtype, i / size * length + k) * cpu::load(x.data, x.dtype, i % size * length + k);
    }
    EXPECT_EQ(cpu::load(out.data, out.dtype, i), sum);
    EXPECT_EQ(std::fmod(sum, 0x1p-14), 0);
  }
}

TEST(Tensors, OneWrongElementIsFound) {
  const auto difference = [](float tolerance, const auto& change) {
    Tensors expected;
    Tensors found;
    expected.random({4, 50}, DType::f32);
    float& element = static_cast<float*>(found.random({4, 50}, DType::f32).data)[77];
    element = change(element);
    return found.difference(expected, tolerance);
  };
  const auto next = [](float x) { return std::nextafter(x, 2.0F); };
  EXPECT_EQ(difference(0, next),
            "1 of the 200 elements of a tensor of f32 [4, 50] differ from the CPU back end's, from element 77 on");
  EXPECT_EQ(difference(0.01F, next), "");
  EXPECT_THAT(difference(0.01F, [](float x) { return x + 0.02F; }), HasSubstr("element 77"));
  EXPECT_THAT(difference(0.01F, [](float /*x*/) { return NAN; }), HasSubstr("element 77"));
}

}  // namespace
}  // namespace samebits::trials
