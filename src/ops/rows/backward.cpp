// The public functions of the backward passes: check everything, then hand the problem to a back end.
#include "ops/rows/operation.h"
#include "samebits/text.h"

namespace samebits {
namespace {

using namespace ops::rows;
using enum Error::Kind;
using enum Arguments::Has;

struct CheckedNormBackward : Checked<NormBackwardParams> {
  CheckedNormBackward(const TensorView& x, const TensorView& grad, const MutableTensorView& out,
                      const RmsNormBackwardOptions& options)
      : Checked(rows_of("x", x)) {
    params.eps = options.eps;
    params.weight_offset = options.weight_offset;
    check_norm(params.eps, params.weight_offset, options.weight.has_value());
    if (options.grad_weight && !options.weight) fail(value, "grad_weight is given; it needs a weight");
    if (options.gate.has_value() != options.grad_gate.has_value()) {
      fail(value, options.gate ? "gate" : "grad_gate", " is given alone; gate and grad_gate must come together");
    }
    arguments.reads({"grad", grad}, params.grad, values);
    if (options.weight) arguments.reads({"weight", *options.weight}, params.weight, shared);
    if (options.gate) arguments.reads({"gate", *options.gate}, params.gate, values);
    if (options.grad_residual) arguments.reads({"grad_residual", *options.grad_residual}, params.grad_residual, values);
    arguments.writes({"out", out}, params.out, values);
    if (options.grad_weight) arguments.writes({"grad_weight", *options.grad_weight}, params.grad_weight, shared);
    if (options.grad_gate) {
      arguments.writes({"grad_gate", *options.grad_gate}, params.grad_gate, values, {params.gate.dtype});
    }
    params.batch = arguments.batch(x.shape[-1]);
    params.inverse_length = 1 / static_cast<float>(greater(params.batch.length, 1));
    params.teams = NormTeams(params.batch.length, params.gate.present);
  }
};

struct CheckedActivationBackward : Checked<ActivationBackwardParams> {
  CheckedActivationBackward(const TensorView& x, const TensorView& grad, const MutableTensorView& out,
                            const Activation& function)
      : Checked(rows_of("x", x, max_activation_length)) {
    const i64 length = activation_output(x, function).shape[-1];
    params.function = function;
    arguments.reads({"grad", grad}, params.grad, values, check::floats, length);
    arguments.writes({"out", out}, params.out, values);
    params.batch = arguments.batch(length);
  }
};

struct CheckedSoftmaxBackward : Checked<SoftmaxBackwardParams> {
  CheckedSoftmaxBackward(const TensorView& x, const TensorView& grad, const MutableTensorView& out,
                         const LogSoftmaxOptions& options, SoftmaxForm form)
      : Checked(rows_of("x", x)) {
    params.form = form;
    check_temperature(options.temperature);
    arguments.reads("temperature", options.temperature, params.temperature);
    if (options.index) arguments.reads({"index", *options.index}, params.index, one, check::indices);
    arguments.reads({"grad", grad}, params.grad, options.index ? one : values);
    arguments.writes({"out", out}, params.out, values);
    params.batch = arguments.batch(x.shape[-1]);
  }
};

}  // namespace

Call rms_norm_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                            const RmsNormBackwardOptions& options) {
  return row_call<CheckedNormBackward>("rms_norm_backward", x, grad, out, options);
}

Call activation_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                              const Activation& function) {
  return row_call<CheckedActivationBackward>("activation_backward", x, grad, out, function);
}

Call softmax_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                           const SoftmaxOptions& options) {
  return row_call<CheckedSoftmaxBackward>("softmax_backward", x, grad, out, LogSoftmaxOptions{options.temperature},
                                          SoftmaxForm::plain);
}

Call log_softmax_backward_call(const TensorView& grad, const TensorView& x, const MutableTensorView& out,
                               const LogSoftmaxOptions& options) {
  const SoftmaxForm form = options.index ? SoftmaxForm::picked_log : SoftmaxForm::log;
  return row_call<CheckedSoftmaxBackward>("log_softmax_backward", x, grad, out, options, form);
}

}  // namespace samebits
