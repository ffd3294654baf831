// `moe_backward`: the checks, and the steps that the README lists.
#include <span>
#include <utility>

#include "ops/gemm/common/plan.h"
#include "ops/moe/problem.h"
#include "ops/moe/scratch.h"
#include "samebits/text.h"

namespace samebits {
namespace ops::moe {
namespace {

using enum Error::Kind;

TensorView with_matrices_transposed(TensorView stack) {
  std::swap(stack.shape[1], stack.shape[2]);
  std::swap(stack.strides[1], stack.strides[2]);
  return stack;
}

/// `[E, N]` as `[E, 1, N]`.
MutableTensorView as_matrices(const MutableTensorView& bias) {
  return {bias.data, bias.dtype, {bias.shape[0], 1, bias.shape[1]}, {bias.strides[0], 0, 1}, bias.device};
}

PairRows pair_rows(const TensorView& view) { return {const_cast<void*>(view.data), view.strides[0]}; }

/// What the steps hand on, with a row for each pair.
struct Layout {
  SortParams sort;
  TensorView offsets;
  MutableTensorView wide;  // the tokens' gradients, then the tokens, and then the pairs' shares of their gradients
  MutableTensorView hidden;
  MutableTensorView grad_preactivation;
  MutableTensorView factors;
  i64 bytes;

  [[nodiscard]] TensorView factor(i64 column) const {
    const auto* first = std::bit_cast<const void*>(std::bit_cast<i64>(factors.data) + 2 * column);
    return {first, factors.dtype, {factors.shape[0], 1}, factors.strides, factors.device};
  }
};

class Backward final : public Operation {
 public:
  Backward(const TensorView& grad, const TensorView& preactivation, const Experts& experts, const Routing& routing,
           const MoeGradients& gradients, const MoeBackwardOptions& options)
      : Operation(grad.device),
        grad_(grad),
        preactivation_(preactivation),
        gate_up_(experts.gate_up.data),
        down_(experts.down.data),
        routing_(routing),
        gradients_(gradients),
        options_(options) {
    if (experts.gate_up.format != Format::plain || experts.down.format != Format::plain) {
      fail(unsupported, "the experts are quantized; a backward pass takes their values in 16 bits, so dequantize them");
    }
    check_inputs(experts);
    check_gradients();
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad", grad_});
    memory.reads({"preactivation", preactivation_});
    memory.reads({"w_gate_up", gate_up_});
    memory.reads({"w_down", down_});
    memory.reads({"expert_ids", routing_.ids});
    memory.reads({"expert_weights", routing_.weights});
    memory.reads("x", options_.x);
    memory.reads("down_bias", options_.down_bias);
    memory.writes({"grad_x", gradients_.x});
    memory.writes({"grad_expert_weights", gradients_.expert_weights});
    if (gradients_.gate_up) memory.writes({"grad_w_gate_up", *gradients_.gate_up});
    if (gradients_.down) memory.writes({"grad_w_down", *gradients_.down});
    if (gradients_.gate_up_bias) memory.writes({"grad_gate_up_bias", *gradients_.gate_up_bias});
    if (gradients_.down_bias) memory.writes({"grad_down_bias", *gradients_.down_bias});
  }

  void plan(Plan& plan) const override {
    const Layout at = lay_out(plan.take(lay_out(nullptr).bytes));
    std::span<u32> queues;  // that the last sort has cleared, and no product has used
    const auto sort = [&](const TensorView& tokens) {
      SortParams params = at.sort;
      params.data = row_copy(tokens, at.wide);
      plan_sort({.ids = routing_.ids.dtype, .data_bytes = 2}, params, plan);
      queues = {params.queues, params.pairs.count() > 0 ? 2U : 0U};
    };
    const auto multiply = [&](gemm::Problem product) {
      product.tuning = options_.tuning;
      if (!queues.empty()) product.prior.queue = std::exchange(queues, queues.subspan(1)).data();
      plan.with_temporary_workspace([&] { gemm::plan_product(product, plan); });
    };
    const auto input_gradient = [&](const TensorView& grad, const TensorView& weights, const MutableTensorView& out) {
      multiply(gemm::reduce({grad, with_matrices_transposed(weights), RowGroups{at.offsets, false}, out, {}}));
    };
    const auto weight_gradient = [&](const TensorView& grad, const TensorView& input, const MutableTensorView& out) {
      multiply(gemm::weight_gradient(grad, input, at.offsets, out));
    };

    sort(grad_);
    input_gradient(at.wide, down_, at.hidden);
    plan_unweigh({grad_.dtype, options_.activation.kind}, unweighing(at), plan);
    if (gradients_.down) weight_gradient(at.wide, at.hidden, *gradients_.down);
    if (gradients_.down_bias) weight_gradient(at.factor(0), at.wide, as_matrices(*gradients_.down_bias));
    if (gradients_.gate_up && options_.x) {
      sort(*options_.x);
      weight_gradient(at.grad_preactivation, at.wide, *gradients_.gate_up);
    }
    input_gradient(at.grad_preactivation, gate_up_, at.wide);
    if (gradients_.gate_up_bias) {
      weight_gradient(at.factor(run_columns), at.grad_preactivation, as_matrices(*gradients_.gate_up_bias));
    }
    if (grad_.elements() > 0 || plan.lists()) plan_sum({grad_.dtype, gradients_.x.dtype}, summing(at), plan);
  }

 private:
  [[nodiscard]] i64 pairs() const { return routing_.ids.elements(); }

  void check_inputs(const Experts& experts) const {
    check::tensor({"grad", grad_}, {DType::bf16, DType::f16}, device());
    if (grad_.rank() != 2 || grad_.shape[1] < 1 || grad_.shape[1] > gemm::max_extent) {
      fail(value, "grad has shape ", grad_.shape, "; it must be [tokens, H], with H from 1 to 2^30");
    }
    const auto check_type = [&](const check::Named& view) { check::tensor(view, {grad_.dtype}, device()); };
    check_type({"w_gate_up", gate_up_});
    check_type({"w_down", down_});
    check_experts(experts, {.activation = options_.activation, .down_bias = options_.down_bias}, grad_.shape[1],
                  device());
    if (gate_up_.shape[1] > gemm::max_extent)
      fail(value, "w_gate_up has shape ", gate_up_.shape, "; 2 I must be at most 2^30");
    check_routing(routing_, grad_.shape[0], device());
    check_type({"preactivation", preactivation_});
    check::shape({"preactivation", preactivation_}, {pairs(), gate_up_.shape[1]});
    check::dense_rows({"preactivation", preactivation_});
    if (options_.x) {
      check_type({"x", *options_.x});
      check::shape({"x", *options_.x}, grad_.shape);
    } else if (gradients_.gate_up) {
      fail(value, "x is missing; the gradient of w_gate_up needs it");
    }
  }

  void check_gradients() const {
    const auto check_like = [&](const char* name, const std::optional<MutableTensorView>& view, const Dims& shape) {
      if (!view) return;
      check::tensor({name, *view}, check::floats, device());
      check::shape({name, *view}, shape);
      if (shape.rank() < 3 || view->strides[1] != 1) check::dense_rows({name, *view});
    };
    check_like("grad_x", gradients_.x, grad_.shape);
    check_like("grad_w_gate_up", gradients_.gate_up, gate_up_.shape);
    check_like("grad_w_down", gradients_.down, down_.shape);
    check_like("grad_gate_up_bias", gradients_.gate_up_bias, {gate_up_.shape[0], gate_up_.shape[1]});
    check_like("grad_down_bias", gradients_.down_bias, {down_.shape[0], down_.shape[1]});
    const check::Named of_weights("grad_expert_weights", gradients_.expert_weights);
    check::tensor(of_weights, {DType::f32}, device());
    check::shape(of_weights, routing_.ids.shape);
    check_dense(of_weights);
  }

  /// To measure, `scratch` may be null.
  [[nodiscard]] Layout lay_out(void* scratch) const {
    Scratch memory = {scratch, device()};
    const SortParams sort = sort_of(routing_.ids, gate_up_.shape[0], memory);
    return {.sort = sort,
            .offsets = {sort.offsets, DType::i32, {sort.pairs.experts + 1}, device()},
            .wide = memory.matrix(grad_.dtype, pairs(), grad_.shape[1]),
            .hidden = memory.matrix(grad_.dtype, pairs(), down_.shape[2]),
            .grad_preactivation = memory.matrix(grad_.dtype, pairs(), gate_up_.shape[1]),
            .factors = memory.matrix(grad_.dtype, pairs(), factor_columns),
            .bytes = memory.allocator.end()};
  }

  [[nodiscard]] UnweighParams unweighing(const Layout& at) const {
    return {.pairs = at.sort.pairs,
            .weights = slots_of(routing_.weights),
            .rows = at.sort.rows,
            .columns = static_cast<int>(down_.shape[2]),
            .activation = options_.activation,
            .hidden = pair_rows(at.hidden),
            .preactivation = pair_rows(preactivation_),
            .grad_preactivation = pair_rows(at.grad_preactivation),
            .factors = pair_rows(at.factors),
            .grad_weights = static_cast<float*>(gradients_.expert_weights.data),
            .down_bias = options_.down_bias ? slots_of(*options_.down_bias) : Slots(),
            .sorted_grad = pair_rows(at.wide),
            .width = static_cast<int>(grad_.shape[1])};
  }

  /// The pairs' shares are weighted already, so every slot takes the first row's factor of 1.
  [[nodiscard]] SumParams summing(const Layout& at) const {
    return {.rows = at.sort.rows,
            .weights = {.first_token = {at.factor(run_columns).data, 0, grad_.dtype}},
            .results = static_cast<const u8*>(at.wide.data),
            .pitch_bytes = pitch_bytes(at.wide),
            .out = gradients_.x.data,
            .out_stride = gradients_.x.strides[0],
            .tokens = at.sort.pairs.tokens,
            .top_k = at.sort.pairs.top_k,
            .columns = static_cast<int>(grad_.shape[1])};
  }

  TensorView grad_;
  TensorView preactivation_;
  TensorView gate_up_;
  TensorView down_;
  Routing routing_;
  MoeGradients gradients_;
  MoeBackwardOptions options_;
};

}  // namespace
}  // namespace ops::moe

Call moe_backward_call(const TensorView& grad, const TensorView& preactivation, const Experts& experts,
                       const Routing& routing, const MoeGradients& gradients, const MoeBackwardOptions& options) {
  return ops::make_call<ops::moe::Backward>("moe_backward", grad, preactivation, experts, routing, gradients, options);
}

}  // namespace samebits
