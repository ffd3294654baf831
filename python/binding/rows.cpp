// The row operators. samebits/_rows.py documents them.
#include "samebits/rows.h"

#include "call.h"
#include "module.h"

namespace samebits::python {
namespace {

using nb::handle;

void run(Call& call, handle tuning, const auto& launch) {
  call.run([] { return std::size_t{0}; }, launch, tuned(tuning, "max_sms"));
}

PerRow<std::int64_t> integer_or_input(Call& call, Name name, handle value,
                                      std::int64_t (*read_number)(Name, handle) = to_int64) {
  if (torch_framework(value) == nullptr) {
    if (is_number(value)) return read_number(name, value);
    if (adapted_framework(value) == nullptr) wrong_type(name, value, "an integer or an array");
  }
  return call.input(name, value);
}

nb::object run_rms_norm(handle x_array, handle weight, handle eps, handle weight_offset, handle gate, handle residual,
                        handle residual_out, handle out_dtype, handle out_array, handle tuning) {
  Call call;
  const TensorView x = call.input("x", x_array);
  RmsNormOptions options = {.weight = call.optional_input("weight", weight),
                            .eps = to_float("eps", eps),
                            .weight_offset = to_float("weight_offset", weight_offset),
                            .gate = call.optional_input("gate", gate),
                            .residual = call.optional_input("residual", residual)};
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  nb::object sum;
  if (!residual_out.is_none()) {
    options.residual_out = call.also_written("residual_out", residual_out);
    sum = nb::borrow(residual_out);
  } else if (options.residual) {
    const Output output = call.allocate({x.shape, options.residual->dtype});
    options.residual_out = output.view;
    sum = output.array;
  }
  run(call, tuning, [&](const Execution& execution) { rms_norm(x, out.view, options, execution); });
  return options.residual ? nb::make_tuple(out.array, sum) : out.array;
}

nb::object run_activation(handle x_array, handle kind, handle out_dtype, handle out_array, handle tuning) {
  Call call;
  const TensorView x = call.input("x", x_array);
  if (kind.is_none()) wrong_type("kind", kind, "a name or a samebits.Activation");
  const Activation function = to_activation(kind);
  const Output out = call.output(out_array, out_dtype, activation_output(x, function));
  run(call, tuning, [&](const Execution& execution) { activation(x, out.view, function, execution); });
  return out.array;
}

nb::object run_softmax(handle x_array, handle temperature, handle out_dtype, handle out_array, handle tuning) {
  Call call;
  const TensorView x = call.input("x", x_array);
  const SoftmaxOptions options = {.temperature = call.number_or_input("temperature", temperature)};
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  run(call, tuning, [&](const Execution& execution) { softmax(x, out.view, options, execution); });
  return out.array;
}

nb::object run_log_softmax(handle x_array, handle temperature, handle index, handle out_dtype, handle out_array,
                           handle tuning) {
  Call call;
  const TensorView x = call.input("x", x_array);
  const LogSoftmaxOptions options = {.temperature = call.number_or_input("temperature", temperature),
                                     .index = call.optional_input("index", index)};
  const Output out = call.output(out_array, out_dtype, log_softmax_output(x, options));
  run(call, tuning, [&](const Execution& execution) { log_softmax(x, out.view, options, execution); });
  return out.array;
}

nb::object run_top_k(handle x_array, handle count, handle index_dtype, handle tuning) {
  Call call;
  const TensorView x = call.input("x", x_array);
  const std::int64_t k = to_int64("k", count);
  const OutputSpec spec = top_k_output(x, k);
  const Output values = call.allocate(spec);
  const Output indices = call.allocate({spec.shape, to_dtype("index_dtype", index_dtype)});
  run(call, tuning, [&](const Execution& execution) { top_k(x, k, values.view, indices.view, execution); });
  return nb::make_tuple(values.array, indices.array);
}

nb::object run_sample(handle logits_array, handle seeds_array, handle positions_array, handle temperature, handle top_k,
                      handle top_p, handle min_p, handle return_logprobs, handle index_dtype, handle tuning) {
  Call call;
  const TensorView logits = call.input("logits", logits_array);
  const auto seeds = integer_or_input(call, "seeds", seeds_array, to_64_bits);
  const auto positions = integer_or_input(call, "positions", positions_array);
  SampleOptions options = {.temperature = call.number_or_input("temperature", temperature)};
  if (!top_k.is_none()) options.top_k = integer_or_input(call, "top_k", top_k);
  if (!top_p.is_none()) options.top_p = call.number_or_input("top_p", top_p);
  if (!min_p.is_none()) options.min_p = call.number_or_input("min_p", min_p);

  const Dims shape = sample_output(logits).shape;
  const Output tokens = call.allocate({shape, to_dtype("index_dtype", index_dtype)});
  nb::object logprobs;
  if (to_flag("return_logprobs", return_logprobs)) {
    const Output output = call.allocate({shape, DType::f32});
    options.logprobs = output.view;
    logprobs = output.array;
  }
  run(call, tuning,
      [&](const Execution& execution) { sample(logits, seeds, positions, tokens.view, options, execution); });
  return options.logprobs ? nb::make_tuple(tokens.array, logprobs) : tokens.array;
}

/// The kernel for dense rows, which are imagined without memory.
nb::tuple plan_rows(handle name, handle length, handle dtype, handle out_dtype, handle weight_dtype, handle gate_dtype,
                    handle residual_dtype, handle kind, handle index, handle count) {
  const TensorView x(nullptr, to_dtype("dtype", dtype), {to_int64("length", length)}, Device::cuda());
  const auto imagined = [&](DType type, const Dims& shape) {
    return MutableTensorView(nullptr, type, shape, x.device);
  };
  const auto out = [&](const Dims& shape) {
    return imagined(unless_none(to_dtype, "out_dtype", out_dtype).value_or(x.dtype), shape);
  };
  const auto like_x = [&](const char* argument, handle type) -> std::optional<TensorView> {
    if (type.is_none()) return std::nullopt;
    return imagined(to_dtype(argument, type), x.shape);
  };

  Kernel kernel;
  if (const std::string_view text = to_text("operator", name); text == "rms_norm") {
    kernel = rms_norm_kernel(x, out(x.shape),
                             {.weight = like_x("weight_dtype", weight_dtype),
                              .gate = like_x("gate_dtype", gate_dtype),
                              .residual = like_x("residual_dtype", residual_dtype)});
  } else if (text == "activation") {
    if (kind.is_none()) wrong_type("activation", kind, "a name or a samebits.Activation");
    const Activation function = to_activation(kind);
    kernel = activation_kernel(x, out(activation_output(x, function).shape), function);
  } else if (text == "softmax") {
    kernel = softmax_kernel(x, out(x.shape));
  } else if (text == "log_softmax") {
    LogSoftmaxOptions options;
    if (to_flag("index", index)) options.index = imagined(DType::i64, {});
    kernel = log_softmax_kernel(x, out(log_softmax_output(x, options).shape), options);
  } else if (text == "top_k") {
    const std::int64_t k = to_int64("k", count);
    const Dims shape = top_k_output(x, k).shape;
    kernel = top_k_kernel(x, k, imagined(x.dtype, shape), imagined(DType::i64, shape));
  } else if (text == "sample") {
    kernel = sample_kernel(x);
  } else {
    fail(Error::Kind::value, "operator is '", text,
         "'; it must be 'rms_norm', 'activation', 'softmax', 'log_softmax', 'top_k' or 'sample'");
  }
  return nb::make_tuple(kernel.name.c_str(), kernel.header.c_str(), kernel.expression.c_str());
}

}  // namespace

void define_rows(nb::module_& module) {
  define(module, "rms_norm", run_rms_norm);
  define(module, "activation", run_activation);
  define(module, "softmax", run_softmax);
  define(module, "log_softmax", run_log_softmax);
  define(module, "top_k", run_top_k);
  define(module, "sample", run_sample);
  define(module, "plan_rows", plan_rows);
}

}  // namespace samebits::python
