// The public function: check everything, then hand the problem to a back end.
#include <cmath>

#include "ops/route/problem.h"
#include "samebits/route.h"
#include "samebits/text.h"

namespace samebits {
namespace ops::route {
namespace {

using enum Error::Kind;

Rows rows_of(const TensorView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.strides[0], view.strides[1]};
}

void check_options(const RouteOptions& options, i64 experts, i64 k) {
  if (options.scoring > Scoring::sigmoid) {
    fail(value, "scoring is ", static_cast<int>(options.scoring), "; it must be one of Scoring's values");
  }
  if (!std::isfinite(options.scale)) fail(value, "scale is ", options.scale, "; it must be finite");
  if (options.scoring == Scoring::softmax && (options.bias || options.groups != 1)) {
    fail(value, options.bias ? "bias" : "groups", " is given with softmax scoring; only sigmoid scoring takes it");
  }
  const int groups = options.groups;
  if (groups < 1 || groups > max_groups || experts % groups != 0 || (groups > 1 && experts < i64{2} * groups)) {
    fail(value, "groups is ", groups, "; it must be at most ", max_groups, ", and divide the ", experts,
         " experts into groups of two or more");
  }
  if (options.top_groups < 1 || options.top_groups > groups) {
    fail(value, "top_groups is ", options.top_groups, "; it must be from 1 to groups, which is ", groups);
  }
  if (const i64 most = lesser<i64>(experts / groups * options.top_groups, max_k); k < 1 || k > most) {
    fail(value, "k is ", k, "; for these experts and groups it must be from 1 to ", most);
  }
}

/// The backward pass has the weights' gradient in their place, under another name.
Problem describe(const TensorView& logits, const TensorView& weights, const TensorView& ids,
                 const RouteOptions& options, const char* weights_name = "weights") {
  check::tensor({"logits", logits}, check::floats, logits.device);
  check::tensor({weights_name, weights}, {DType::f32}, logits.device);
  check::tensor({"ids", ids}, check::indices, logits.device);
  if (logits.rank() != 2 || logits.shape[1] < 1 || logits.shape[1] > max_experts) {
    fail(value, "logits has shape ", logits.shape, "; it must be [tokens, E], with E from 1 to ", max_experts);
  }
  const Dims chosen = {logits.shape[0], weights.rank() > 0 ? weights.shape[-1] : 1};
  check::shape({weights_name, weights}, chosen);
  check::shape({"ids", ids}, chosen);
  check_options(options, logits.shape[1], chosen[1]);
  return {.logits = rows_of(logits),
          .weights = rows_of(weights),
          .ids = rows_of(ids),
          .bias = check::vector("bias", options.bias, logits.shape[1], check::floats, logits.device),
          .tokens = chosen[0],
          .experts = static_cast<int>(logits.shape[1]),
          .k = static_cast<int>(chosen[1]),
          .groups = options.groups,
          .top_groups = options.top_groups,
          .sigmoid = options.scoring == Scoring::sigmoid,
          .normalize = options.normalize,
          .scale = options.scale};
}

class Route final : public Operation {
 public:
  Route(const TensorView& logits, const MutableTensorView& weights, const MutableTensorView& ids,
        const RouteOptions& options)
      : Operation(logits.device),
        logits_(logits),
        weights_(weights),
        ids_(ids),
        bias_(options.bias),
        problem_(describe(logits, weights, ids, options)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"logits", logits_});
    memory.reads("bias", bias_);
    memory.writes({"weights", weights_});
    memory.writes({"ids", ids_});
  }

  void plan(Plan& plan) const override { plan.on_cpu() ? run_cpu(problem_) : gpu::plan(problem_, plan); }

 private:
  TensorView logits_;
  MutableTensorView weights_;
  MutableTensorView ids_;
  std::optional<TensorView> bias_;
  Problem problem_;
};

class Backward final : public Operation {
 public:
  Backward(const TensorView& grad, const TensorView& logits, const TensorView& ids, const MutableTensorView& out,
           const RouteOptions& options)
      : Operation(logits.device), grad_(grad), logits_(logits), ids_(ids), out_(out) {
    problem_.forward = describe(logits, grad, ids, options, "grad");
    check::tensor({"out", out}, check::floats, device());
    check::shape({"out", out}, logits.shape);
    problem_.out = rows_of(out);
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad", grad_});
    memory.reads({"logits", logits_});
    memory.reads({"ids", ids_});
    memory.writes({"out", out_});
  }

  void plan(Plan& plan) const override { plan.on_cpu() ? run_cpu(problem_) : gpu::plan(problem_, plan); }

 private:
  TensorView grad_;
  TensorView logits_;
  TensorView ids_;
  MutableTensorView out_;
  BackwardProblem problem_;
};

}  // namespace
}  // namespace ops::route

Call route_backward_call(const TensorView& grad, const TensorView& logits, const TensorView& ids,
                         const MutableTensorView& out, const RouteOptions& options) {
  return ops::make_call<ops::route::Backward>("route_backward", grad, logits, ids, out, options);
}

Call route_call(const TensorView& logits, const MutableTensorView& weights, const MutableTensorView& ids,
                const RouteOptions& options) {
  return ops::make_call<ops::route::Route>("route", logits, weights, ids, options);
}

}  // namespace samebits
