// The public functions. Each `Call` checks its arguments and looks at no pointer; `run` then checks the memory.
#include <cmath>

#include "samebits/text.h"
#include "ops/rows/problem.h"

namespace samebits {
namespace {

using namespace ops::rows;
using enum Error::Kind;
using enum Arguments::Has;

/// `arguments` points into `params`, so a call stays where it was made.
template <class Params>
struct Call {
  Params params;
  Arguments arguments;

  explicit Call(const check::Named& x) : arguments(x, params.x) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void run(const Execution& execution) {
    arguments.check_memory(execution);
    if (params.batch.rows == 0 || params.batch.length == 0) return;
    arguments.device().is_cuda() ? run_gpu(params, arguments.device(), execution) : run_cpu(params);
  }

  [[nodiscard]] Kernel kernel() const { return gpu_kernel(params); }
};

check::Named rows_of(const char* name, const TensorView& x, i64 longest = max_length) {
  check_rows({name, x}, longest);
  return {name, x};
}

void check_temperature(const PerRow<float>& temperature) {
  if (const auto* number = std::get_if<float>(&temperature); number && !(std::isfinite(*number) && *number >= 0)) {
    fail(value, "temperature is ", *number, "; it must be finite and not negative");
  }
}

void check_probability(const char* name, const PerRow<float>& probability) {
  if (const auto* number = std::get_if<float>(&probability); number && !(*number >= 0 && *number <= 1)) {
    fail(value, name, " is ", *number, "; it must be from 0 to 1");
  }
}

struct NormCall : Call<NormParams> {
  NormCall(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options) : Call(rows_of("x", x)) {
    params.eps = options.eps;
    params.weight_offset = options.weight_offset;
    if (!std::isfinite(params.eps) || params.eps < 0) {
      fail(value, "eps is ", params.eps, "; it must be finite and not negative");
    }
    if (!std::isfinite(params.weight_offset) || (params.weight_offset != 0 && !options.weight)) {
      fail(value, "weight_offset is ", params.weight_offset, "; it must be finite, and 0 if there is no weight");
    }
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

struct ActivationCall : Call<ActivationParams> {
  ActivationCall(const TensorView& x, const MutableTensorView& out, const Activation& function)
      : Call(rows_of("x", x, max_activation_length)) {
    const i64 length = activation_output(x, function).shape[-1];
    params.function = function;
    arguments.writes({"out", out}, params.out, values, value_types, length);
    params.batch = arguments.batch(length);
  }
};

struct SoftmaxCall : Call<SoftmaxParams> {
  SoftmaxCall(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options)
      : Call(rows_of("x", x)) {
    finish(x, out, options.temperature, SoftmaxForm::plain);
  }

  SoftmaxCall(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options)
      : Call(rows_of("x", x)) {
    if (options.index) {
      if (x.shape[-1] == 0) fail(value, "x has shape ", x.shape, "; with an index, its rows must not be empty");
      arguments.reads({"index", *options.index}, params.index, one, index_types);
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

struct TopKCall : Call<TopKParams> {
  TopKCall(const TensorView& x, i64 k, const MutableTensorView& winners, const MutableTensorView& indices)
      : Call(rows_of("x", x)) {
    params.k = static_cast<int>(top_k_output(x, k).shape[-1]);
    arguments.writes({"values", winners}, params.values, entries, {x.dtype}, k);
    arguments.writes({"indices", indices}, params.indices, entries, index_types, k);
    params.batch = arguments.batch(x.shape[-1]);
    if (k == 0) params.batch.rows = 0;
  }
};

struct SampleCall : Call<SampleParams> {
  SampleCall(const TensorView& logits, const PerRow<std::int64_t>& seeds, const PerRow<std::int64_t>& positions,
             const MutableTensorView& tokens, const SampleOptions& options)
      : Call(rows_of("logits", logits)) {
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
    arguments.writes({"tokens", tokens}, params.tokens, one, index_types);
    if (options.logprobs) arguments.writes({"logprobs", *options.logprobs}, params.logprobs, one, {DType::f32});
    params.batch = arguments.batch(logits.shape[-1]);
  }
};

}  // namespace

void rms_norm(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options,
              const Execution& execution) {
  NormCall(x, out, options).run(execution);
}

Kernel rms_norm_kernel(const TensorView& x, const MutableTensorView& out, const RmsNormOptions& options) {
  return NormCall(x, out, options).kernel();
}

void activation(const TensorView& x, const MutableTensorView& out, const Activation& function,
                const Execution& execution) {
  ActivationCall(x, out, function).run(execution);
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

Kernel activation_kernel(const TensorView& x, const MutableTensorView& out, const Activation& function) {
  return ActivationCall(x, out, function).kernel();
}

void softmax(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options,
             const Execution& execution) {
  SoftmaxCall(x, out, options).run(execution);
}

Kernel softmax_kernel(const TensorView& x, const MutableTensorView& out, const SoftmaxOptions& options) {
  return SoftmaxCall(x, out, options).kernel();
}

void log_softmax(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options,
                 const Execution& execution) {
  SoftmaxCall(x, out, options).run(execution);
}

OutputSpec log_softmax_output(const TensorView& x, const LogSoftmaxOptions& options) {
  check_rows({"x", x});
  return {options.index ? without_last_axis(x.shape) : x.shape, x.dtype};
}

Kernel log_softmax_kernel(const TensorView& x, const MutableTensorView& out, const LogSoftmaxOptions& options) {
  return SoftmaxCall(x, out, options).kernel();
}

void top_k(const TensorView& x, std::int64_t k, const MutableTensorView& values, const MutableTensorView& indices,
           const Execution& execution) {
  TopKCall(x, k, values, indices).run(execution);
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

Kernel top_k_kernel(const TensorView& x, std::int64_t k, const MutableTensorView& values,
                    const MutableTensorView& indices) {
  return TopKCall(x, k, values, indices).kernel();
}

void sample(const TensorView& logits, const PerRow<std::int64_t>& seeds, const PerRow<std::int64_t>& positions,
            const MutableTensorView& tokens, const SampleOptions& options, const Execution& execution) {
  SampleCall(logits, seeds, positions, tokens, options).run(execution);
}

OutputSpec sample_output(const TensorView& logits) {
  check_rows({"logits", logits});
  return {without_last_axis(logits.shape), DType::i64};
}

Kernel sample_kernel(const TensorView& logits) {
  const OutputSpec spec = sample_output(logits);
  const std::int64_t any = 0;
  return SampleCall(logits, any, any, {nullptr, spec.dtype, spec.shape, logits.device}, {}).kernel();
}

}  // namespace samebits
