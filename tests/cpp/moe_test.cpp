// What Python can't reach: the order of the sort.
#include <gmock/gmock.h>

#include <array>
#include <cstddef>
#include <vector>

#include "ops/moe/problem.h"

namespace samebits {
namespace {

using testing::ElementsAre;

/// Three tokens of 8 values, two slots and four experts. Each tensor has a kilobyte of its own.
struct Layer {
  alignas(16) std::array<std::byte, 7168> memory = {};
  Device device;

  MutableTensorView view(std::size_t place, DType type, const Dims& shape) {
    return {&memory.at(1024 * place), type, shape, device};
  }
  TensorView x() { return view(0, DType::bf16, {3, 8}); }
  Experts experts() { return {view(1, DType::bf16, {4, 16, 8}), view(2, DType::bf16, {4, 8, 8})}; }
  Routing routing() { return {view(3, DType::i32, {3, 2}), view(4, DType::f32, {3, 2})}; }
  MutableTensorView out() { return view(5, DType::bf16, {3, 8}); }
};

TEST(Moe, SortsPairsByExpertAndThenInOrder) {
  Layer layer = {.device = Device::cpu()};
  const int ids[] = {3, 1, -1, 3, 1, 4};
  Routing routing = layer.routing();
  routing.ids.data = ids;
  std::vector<int> scratch(1024);
  const ops::moe::Problem problem =
      ops::moe::lay_out({layer.x(), layer.experts(), routing, layer.out(), {}}, scratch.data());
  ASSERT_LE(problem.scratch_bytes, 4 * std::ssize(scratch));
  sort_cpu(problem.sort_config, problem.sort);
  EXPECT_THAT(std::vector(problem.sort.offsets, problem.sort.offsets + 5), ElementsAre(0, 0, 2, 2, 4));
  EXPECT_THAT(std::vector(problem.sort.rows, problem.sort.rows + 6), ElementsAre(2, 0, -1, 3, 1, -1));
}

}  // namespace
}  // namespace samebits
