// `moe_sum`: the last step of `moe` alone.
#include "ops/moe/problem.h"
#include "samebits/text.h"

namespace samebits {
namespace ops::moe {
namespace {

class Sum final : public Operation {
 public:
  Sum(const TensorView& results, const TensorView& weights, const MutableTensorView& out)
      : Operation(results.device), results_(results), weights_(weights), out_(out) {
    check::tensor({"results", results}, {DType::bf16, DType::f16}, device());
    check::tensor({"weights", weights}, check::floats, device());
    check::tensor({"out", out}, check::floats, device());
    if (results.rank() != 3 || results.shape[2] * 2 % run_bytes != 0 || results.shape[2] >= 1 << 24 ||
        results.shape[0] * results.shape[1] > 1 << 24) {
      fail(Error::Kind::value, "results has shape ", results.shape,
           "; it must be [tokens, top_k, H], with H a multiple of 8, and both H and tokens × top_k within 2^24");
    }
    const auto dense = contiguous_strides(results.shape);
    for (int axis = 0; axis < 3; ++axis) {
      const bool fits = results.shape[axis] <= 1 || results.elements() == 0 || results.strides[axis] == dense[axis];
      if (!fits || reinterpret_cast<i64>(results.data) % run_bytes != 0) {
        fail(Error::Kind::value, "results has strides ", results.strides,
             "; it must be dense, and aligned to 16 bytes");
      }
    }
    check::shape({"weights", weights}, {results.shape[0], results.shape[1]});
    check::shape({"out", out}, {results.shape[0], results.shape[2]});
    check::dense_rows({"out", out});
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"results", results_});
    memory.reads({"weights", weights_});
    memory.writes({"out", out_});
  }

  void plan(Plan& plan) const override {
    if (out_.elements() == 0 && !plan.lists()) return;
    const SumConfig config = {results_.dtype, out_.dtype};
    const SumParams sum = {.weights = {{weights_.data, weights_.strides[1], weights_.dtype}, weights_.strides[0]},
                           .results = static_cast<const u8*>(results_.data),
                           .pitch_bytes = static_cast<u32>(2 * results_.shape[2]),
                           .out = out_.data,
                           .out_stride = out_.strides[0],
                           .tokens = static_cast<int>(results_.shape[0]),
                           .top_k = static_cast<int>(results_.shape[1]),
                           .columns = static_cast<int>(results_.shape[2])};
    plan.on_cpu() ? sum_cpu(config, sum) : gpu::plan_sum(config, sum, plan);
  }

 private:
  TensorView results_;
  TensorView weights_;
  MutableTensorView out_;
};

}  // namespace
}  // namespace ops::moe

Call moe_sum_call(const TensorView& results, const TensorView& weights, const MutableTensorView& out) {
  return ops::make_call<ops::moe::Sum>(results, weights, out);
}

}  // namespace samebits
