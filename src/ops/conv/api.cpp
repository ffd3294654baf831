// The public function: check everything, then hand the problem to a back end.
#include "ops/conv/problem.h"
#include "ops/recurrent/check.h"
#include "samebits/conv.h"
#include "samebits/text.h"

namespace samebits {
namespace ops::conv {
namespace {

using enum Error::Kind;

Params describe(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                const MutableTensorView& out, const CausalConv1dOptions& options) {
  check::tensor({"x", x}, check::floats, x.device);
  check::tensor({"weight", weight}, check::floats, x.device);
  check::tensor({"state", state}, {x.dtype}, x.device);
  check::tensor({"out", out}, {x.dtype}, x.device);
  recurrent::check_token_axes({"x", x}, "T, C", options.sequences);
  check::shape({"out", out}, x.shape);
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

}  // namespace
}  // namespace ops::conv

Call causal_conv1d_call(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                        const MutableTensorView& out, const CausalConv1dOptions& options) {
  return ops::make_call<ops::conv::Convolution>(x, weight, state, out, options);
}

}  // namespace samebits
