// `grouped_gemm_weight_backward`: a product of two transposed operands, whose groups cut K.
#include "ops/gemm/check.h"
#include "ops/gemm/common/plan.h"

namespace samebits {
namespace ops::gemm {
namespace {

using enum Error::Kind;

/// `[rows, columns]` as an operand whose K is the rows.
Matrices columns_of(const TensorView& view) {
  const View4 elements = {const_cast<void*>(view.data),
                          view.dtype,
                          {1, 1, view.shape[1], view.shape[0]},
                          {0, 0, view.strides[1], view.strides[0]}};
  return {.elements = elements, .scales = {}, .blocks = {}};
}

/// `[E, N, K]`, or with `swapped` its matrices' transposes.
View4 stack_of(const TensorView& view, bool swapped = false) {
  const int rows = swapped ? 2 : 1;
  return {const_cast<void*>(view.data),
          view.dtype,
          {1, view.shape[0], view.shape[rows], view.shape[3 - rows]},
          {0, view.strides[0], view.strides[rows], 1}};
}

class WeightBackward final : public Operation {
 public:
  WeightBackward(const TensorView& grad, const TensorView& a, const TensorView& offsets, const MutableTensorView& out,
                 const WeightGradientOptions& options)
      : Operation(grad.device), grad_(grad), a_(a), offsets_(offsets), out_(out), options_(options) {
    const Dims shape = grouped_gemm_weight_backward_output(grad, a, offsets).shape;
    const auto check_stack = [&](const check::Named& view) {
      check::tensor(view, check::floats, device());
      check::shape(view, shape);
      check::dense_rows(view);
    };
    check_stack({"out", out});
    if (options.residual) check_stack({"residual", *options.residual});
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad", grad_});
    memory.reads({"a", a_});
    memory.reads({"offsets", offsets_});
    if (!adds_in_place(options_.residual, out_)) memory.reads("residual", options_.residual);
    memory.writes({"out", out_});
  }

  void plan(Plan& plan) const override {
    Problem problem = weight_gradient(grad_, a_, offsets_, out_);
    problem.alpha = options_.alpha;
    problem.tuning = options_.tuning;
    if (options_.residual) problem.residual = stack_of(*options_.residual);
    plan_product(problem, plan);
  }

 private:
  TensorView grad_;
  TensorView a_;
  TensorView offsets_;
  MutableTensorView out_;
  WeightGradientOptions options_;
};

}  // namespace

Problem weight_gradient(const TensorView& grad, const TensorView& a, const TensorView& offsets,
                        const MutableTensorView& out) {
  const bool swapped = out.elements() > 0 && out.shape[2] > 1 && out.strides[2] != 1;
  return {.a = columns_of(swapped ? a : grad),
          .b = columns_of(swapped ? grad : a),
          .out = stack_of(out, swapped),
          .groups = {.offsets = {offsets.data, offsets.strides[0], offsets.dtype},
                     .count = static_cast<int>(out.shape[0]),
                     .cut_k = true}};
}

}  // namespace ops::gemm

OutputSpec grouped_gemm_weight_backward_output(const TensorView& grad, const TensorView& a, const TensorView& offsets) {
  using namespace ops::gemm;
  check::tensor({"grad", grad}, {DType::bf16, DType::f16}, grad.device);
  check::tensor({"a", a}, {grad.dtype}, grad.device);
  check::tensor({"offsets", offsets}, check::indices, grad.device);
  if (grad.rank() != 2 || a.rank() != 2 || grad.shape[0] != a.shape[0] ||
      std::max({grad.shape[0], grad.shape[1], a.shape[1]}) > max_extent) {
    fail(value, "grad has shape ", grad.shape, " and a has shape ", a.shape,
         "; they must be [rows, N] and [rows, K], with each extent at most 2^30");
  }
  if (offsets.rank() != 1 || offsets.shape[0] < 2 || offsets.shape[0] > max_groups + 1) {
    fail(value, "offsets has shape ", offsets.shape, "; it must be [E + 1], with E from 1 to ", max_groups);
  }
  return {{offsets.shape[0] - 1, grad.shape[1], a.shape[1]}, a.dtype};
}

Call grouped_gemm_weight_backward_call(const TensorView& grad, const TensorView& a, const TensorView& offsets,
                                       const MutableTensorView& out, const WeightGradientOptions& options) {
  return ops::make_call<ops::gemm::WeightBackward>("grouped_gemm_weight_backward", grad, a, offsets, out, options);
}

}  // namespace samebits
