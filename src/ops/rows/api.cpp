// The public functions: check everything, then hand the problem to a back end.
#include "ops/rows/operation.h"
#include "samebits/text.h"

namespace samebits {
namespace {

using namespace ops::rows;
using enum Error::Kind;
using enum Arguments::Has;

void check_probability(const char* name, const PerRow<float>& probability) {
  if (const auto* number = std::get_if<float>(&probability); number && !(*number >= 0 && *number <= 1)) {
    fail(value, name, " is ", *number, "; it must be from 0 to 1");
  }
}

struct CheckedNorm : Checked<NormParams> {
  CheckedNorm(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options)
      : Checked(rows_of("x", x)) {
    params.eps = options.eps;
    params.weight_offset = options.weight_offset;
    check_norm(params.eps, params.weight_offset, options.weight.has_value());
    if (options.weight) arguments.reads({"weight", *options.weight}, params.weight, shared);
    if (options.gate) arguments.reads({"gate", *options.gate}, params.gate, values);
    if (options.residual) arguments.reads({"residual", *options.residual}, params.residual, values);
    arguments.writes({"out", out}, params.out, values);
    if (options.residual_out) {
      if (!options.residual) fail(value, "residual_out is given; it needs a residual");
      arguments.writes({"residual_out", *options.residual_out}, params.residual_out, values, {params.residual.dtype});
    }
    params.batch = arguments.batch(x.shape[-1]);
  }
};

struct CheckedActivation : Checked<ActivationParams> {
  CheckedActivation(const TensorView& x, const MutableTensorView& out, const Activation& function)
      : Checked(rows_of("x", x, max_activation_length)) {
    const i64 length = activation_output(x, function).shape[-1];
    params.function = function;
    arguments.writes({"out", out}, params.out, values, check::floats, length);
    params.batch = arguments.batch(length);
  }
};

struct CheckedSoftmax : Checked<SoftmaxParams> {
  CheckedSoftmax(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options)
      : Checked(rows_of("x", x)) {
    finish(x, out, options.temperature, SoftmaxForm::plain);
  }

  CheckedSoftmax(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options)
      : Checked(rows_of("x", x)) {
    if (options.index) {
      if (x.shape[-1] == 0) fail(value, "x has shape ", x.shape, "; with an index, its rows must not be empty");
      arguments.reads({"index", *options.index}, params.index, one, check::indices);
    }
    finish(x, out, options.temperature, options.index ? SoftmaxForm::picked_log : SoftmaxForm::log);
  }

  void finish(const TensorView& x, const MutableTensorView& out, const PerRow<float>& temperature, SoftmaxForm form) {
    params.form = form;
    check_temperature(temperature);
    arguments.reads("temperature", temperature, params.temperature);
    arguments.writes({"out", out}, params.out, form == SoftmaxForm::picked_log ? one : values);
    params.batch = arguments.batch(x.shape[-1]);
  }
};

struct CheckedTopK : Checked<TopKParams> {
  CheckedTopK(const TensorView& x, i64 k, const MutableTensorView& winners, const MutableTensorView& indices)
      : Checked(rows_of("x", x)) {
    params.k = static_cast<int>(top_k_output(x, k).shape[-1]);
    arguments.writes({"values", winners}, params.values, entries, {x.dtype}, k);
    arguments.writes({"indices", indices}, params.indices, entries, check::indices, k);
    params.batch = arguments.batch(x.shape[-1]);
    if (k == 0) params.batch.rows = 0;
  }
};

struct CheckedSample : Checked<SampleParams> {
  CheckedSample(const TensorView& logits, const PerRow<std::int64_t>& seeds, const PerRow<std::int64_t>& positions,
                const MutableTensorView& tokens, const SampleOptions& options)
      : Checked(rows_of("logits", logits)) {
    if (logits.shape[-1] == 0) fail(value, "logits has shape ", logits.shape, "; its rows must not be empty");
    check_temperature(options.temperature);
    check_probability("top_p", options.top_p);
    check_probability("min_p", options.min_p);
    arguments.reads("seeds", seeds, params.seed, {DType::i32, DType::i64, DType::uint64});
    arguments.reads("positions", positions, params.position);
    arguments.reads("temperature", options.temperature, params.temperature);
    arguments.reads("top_k", options.top_k, params.top_k);
    arguments.reads("top_p", options.top_p, params.top_p);
    arguments.reads("min_p", options.min_p, params.min_p);
    arguments.writes({"tokens", tokens}, params.tokens, one, check::indices);
    if (options.logprobs) arguments.writes({"logprobs", *options.logprobs}, params.logprobs, one, {DType::f32});
    params.batch = arguments.batch(logits.shape[-1]);
  }
};

}  // namespace

Call rms_norm_call(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options) {
  return row_call<CheckedNorm>("rms_norm", x, out, options);
}

Call activation_call(const TensorView& x, const MutableTensorView& out, const Activation& function) {
  return row_call<CheckedActivation>("activation", x, out, function);
}

OutputSpec activation_output(const TensorView& x, const Activation& function) {
  check_rows({"x", x}, max_activation_length);
  check::activation(function);
  OutputSpec spec = {x.shape, x.dtype};
  if (is_gated(function.kind)) {
    if (x.shape[-1] % 2 != 0) fail(value, "x has shape ", x.shape, "; for a gated kind, its last axis must be even");
    spec.shape[-1] /= 2;
  }
  return spec;
}

Call softmax_call(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options) {
  return row_call<CheckedSoftmax>("softmax", x, out, options);
}

Call log_softmax_call(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options) {
  return row_call<CheckedSoftmax>("log_softmax", x, out, options);
}

OutputSpec log_softmax_output(const TensorView& x, const LogSoftmaxOptions& options) {
  check_rows({"x", x});
  return {options.index ? without_last_axis(x.shape) : x.shape, x.dtype};
}

Call top_k_call(const TensorView& x, std::int64_t k, const MutableTensorView& values,
                const MutableTensorView& indices) {
  return row_call<CheckedTopK>("top_k", x, k, values, indices);
}

OutputSpec top_k_output(const TensorView& x, std::int64_t k) {
  check_rows({"x", x});
  if (const i64 most = lesser<i64>(x.shape[-1], max_k); k < 0 || k > most) {
    fail(value, "k is ", k, "; for x of shape ", x.shape, " it must be from 0 to ", most);
  }
  OutputSpec spec = {x.shape, x.dtype};
  spec.shape[-1] = k;
  return spec;
}

Call sample_call(const TensorView& logits, const PerRow<std::int64_t>& seeds, const PerRow<std::int64_t>& positions,
                 const MutableTensorView& tokens, const SampleOptions& options) {
  return row_call<CheckedSample>("sample", logits, seeds, positions, tokens, options);
}

OutputSpec sample_output(const TensorView& logits) {
  check_rows({"logits", logits});
  return {without_last_axis(logits.shape), DType::i64};
}

}  // namespace samebits
