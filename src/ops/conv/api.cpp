// The public functions: check everything, then hand the problem to a back end.
#include "ops/conv/problem.h"
#include "ops/recurrent/backward.h"
#include "ops/recurrent/check.h"
#include "samebits/conv.h"
#include "samebits/text.h"

namespace samebits {
namespace ops::conv {
namespace {

using enum Error::Kind;

Params describe(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                const MutableTensorView& out, const CausalConv1dOptions& options, const char* out_name = "out") {
  check::tensor({"x", x}, check::floats, x.device);
  check::tensor({"weight", weight}, check::floats, x.device);
  check::tensor({"state", state}, {x.dtype}, x.device);
  check::tensor({out_name, out}, {x.dtype}, x.device);
  recurrent::check_token_axes({"x", x}, "T, C", options.sequences);
  check::shape({out_name, out}, x.shape);
  const i64 channels = x.shape[-1];
  if (weight.rank() != 2 || weight.shape[0] != channels || weight.shape[1] < 2 || weight.shape[1] > max_width) {
    fail(value, "weight has shape ", weight.shape, "; it must be [", channels, ", W], with W from 2 to ", max_width);
  }
  check::activation(options.activation);
  if (options.activation.kind != ActivationKind::none && options.activation.kind != ActivationKind::silu) {
    fail(value, "activation is of kind ", static_cast<int>(options.activation.kind), "; it must be silu or none");
  }

  const i64 width = weight.shape[1];
  const i64 history = state.rank() == 3 && state.shape[2] == width ? width : width - 1;
  const Params params = {
      .x = recurrent::token_view(x, options.sequences),
      .out = recurrent::token_view(out, options.sequences),
      .weight = {const_cast<void*>(weight.data),
                 weight.dtype,
                 {channels, width, 1, 1},
                 {weight.strides[0], weight.strides[1]}},
      .bias = check::vector("bias", options.bias, channels, check::floats, x.device),
      .activation = options.activation,
      .sequences = recurrent::describe({"x", x}, state, {channels, history}, options.sequences),
  };
  // The kernel numbers its channels and its blocks in ints.
  const i64 blocks = params.sequences.tiles(tile_tokens) * ceil_div<i64>(lesser(channels, i64{1} << 30), threads);
  if (channels >= i64{1} << 30 || blocks >= i64{1} << 31) {
    fail(value, "x has shape ", x.shape, " in ", params.sequences.count, " sequences; that is too many for one call");
  }
  return params;
}

class Convolution final : public Operation {
 public:
  Convolution(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
              const MutableTensorView& out, const CausalConv1dOptions& options)
      : Operation(x.device),
        x_(x),
        weight_(weight),
        state_(state),
        out_(out),
        options_(options),
        params_(describe(x, weight, state, out, options)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"x", x_});
    memory.reads({"weight", weight_});
    memory.reads("bias", options_.bias);
    recurrent::list_memory(memory, state_, options_.sequences);
    memory.writes({"out", out_});
  }

  void plan(Plan& plan) const override {
    if (!plan.on_cpu()) return gpu::plan(params_, plan);
    if (!params_.empty()) run_cpu(params_);
  }

 private:
  TensorView x_;
  TensorView weight_;
  MutableTensorView state_;
  MutableTensorView out_;
  CausalConv1dOptions options_;
  Params params_;
};

Backward describe(const TensorView& grad, const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                  const CausalConv1dGradients& gradients, const CausalConv1dOptions& options) {
  const Params forward = describe(x, weight, state, recurrent::as_mutable(grad), options, "grad");
  const MutableTensorView& d_weight = gradients.weight;
  check::tensor({"gradients.x", gradients.x}, {x.dtype}, x.device);
  check::shape({"gradients.x", gradients.x}, x.shape);
  check::tensor({"gradients.weight", d_weight}, check::floats, x.device);
  check::shape({"gradients.weight", d_weight}, weight.shape);

  const int width = static_cast<int>(weight.shape[1]);
  recurrent::Totals totals = {.tiles = ceil_div(forward.sequences.rows(), Backward::tile_rows),
                              .vectors = options.bias ? width + 1 : width,
                              .length = static_cast<int>(weight.shape[0]),
                              .strands = 4};
  for (int i = 0; i < width; ++i) {
    u8* column = static_cast<u8*>(d_weight.data);
    if (column != nullptr) column += i * d_weight.strides[1] * size_of(d_weight.dtype);
    totals.to[i] = {column, d_weight.strides[0], d_weight.dtype};
  }
  totals.to[width] = recurrent::destination("gradients.bias", gradients.bias, "bias", options.bias);
  return {forward, recurrent::token_view(gradients.x, options.sequences), totals};
}

class ConvolutionBackward final : public Operation {
 public:
  ConvolutionBackward(const TensorView& grad, const TensorView& x, const TensorView& weight, const TensorView& state,
                      const CausalConv1dGradients& gradients, const CausalConv1dOptions& options)
      : Operation(x.device),
        grad_(grad),
        x_(x),
        weight_(weight),
        state_(recurrent::as_mutable(state)),
        gradients_(gradients),
        options_{options.bias, options.activation, recurrent::read_only(options.sequences)},
        problem_(describe(grad, x, weight, state_, gradients, options_)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad", grad_});
    memory.reads({"x", x_});
    memory.reads({"weight", weight_});
    memory.reads("bias", options_.bias);
    recurrent::list_memory(memory, state_, options_.sequences);
    memory.writes({"gradients.x", gradients_.x});
    memory.writes({"gradients.weight", gradients_.weight});
    if (gradients_.bias) memory.writes({"gradients.bias", *gradients_.bias});
  }

  void plan(Plan& plan) const override {
    Backward problem = problem_;
    problem.totals.partials = plan.take<float>(problem.totals.tiles * problem.totals.columns());
    plan.on_cpu() ? run_cpu(problem) : gpu::plan(problem, plan);
    recurrent::add_partials(problem.totals, plan);
  }

 private:
  TensorView grad_;
  TensorView x_;
  TensorView weight_;
  MutableTensorView state_;
  CausalConv1dGradients gradients_;
  CausalConv1dOptions options_;
  Backward problem_;
};

}  // namespace
}  // namespace ops::conv

Call causal_conv1d_call(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                        const MutableTensorView& out, const CausalConv1dOptions& options) {
  return ops::make_call<ops::conv::Convolution>("causal_conv1d", x, weight, state, out, options);
}

Call causal_conv1d_backward_call(const TensorView& grad, const TensorView& x, const TensorView& weight,
                                 const TensorView& state, const CausalConv1dGradients& gradients,
                                 const CausalConv1dOptions& options) {
  return ops::make_call<ops::conv::ConvolutionBackward>("causal_conv1d_backward", grad, x, weight, state, gradients,
                                                        options);
}

}  // namespace samebits
