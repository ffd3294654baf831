// The Python binding of the row operators.
#include "binding/invocation.h"
#include "samebits/rows.h"

namespace samebits::python {
namespace {

nb::object run_rms_norm(handle x_array, handle weight, handle eps, handle weight_offset, handle gate, handle residual,
                        handle residual_out, handle out_dtype, handle out_array, handle tuning) {
  Invocation call;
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
  call.run(rms_norm_call(x, out.view, options), tuning);
  return options.residual ? nb::make_tuple(out.array, sum) : out.array;
}

nb::object run_rms_norm_backward(handle grad_array, handle x_array, handle weight, handle eps, handle weight_offset,
                                 handle gate, handle grad_residual, handle frozen_weight, handle out_dtype,
                                 handle out_array, handle workspace, handle tuning) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView x = call.input("x", x_array);
  RmsNormBackwardOptions options = {.weight = call.optional_input("weight", weight),
                                    .eps = to_float("eps", eps),
                                    .weight_offset = to_float("weight_offset", weight_offset),
                                    .gate = call.optional_input("gate", gate),
                                    .grad_residual = call.optional_input("grad_residual", grad_residual)};
  const bool sums_weight = !to_flag("frozen_weight", frozen_weight);
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  const auto gradient_of = [&](const std::optional<TensorView>& input,
                               std::optional<MutableTensorView>& view) -> nb::object {
    if (!input) return nb::none();
    const Output output = call.allocate({input->shape, input->dtype});
    view = output.view;
    return output.array;
  };
  const nb::object grad_weight = gradient_of(sums_weight ? options.weight : std::nullopt, options.grad_weight);
  const nb::object grad_gate = gradient_of(options.gate, options.grad_gate);
  call.run(rms_norm_backward_call(grad, x, out.view, options), tuning, workspace);
  return nb::make_tuple(out.array, grad_weight, grad_gate);
}

Activation to_kind(handle kind) {
  if (kind.is_none()) wrong_type("kind", kind, "a name or a samebits.Activation");
  return to_activation(kind);
}

nb::object run_activation(handle x_array, handle kind, handle out_dtype, handle out_array, handle tuning) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const Activation function = to_kind(kind);
  const Output out = call.output(out_array, out_dtype, activation_output(x, function));
  call.run(activation_call(x, out.view, function), tuning);
  return out.array;
}

nb::object run_activation_backward(handle grad_array, handle x_array, handle kind, handle out_dtype, handle out_array,
                                   handle tuning) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView x = call.input("x", x_array);
  const Activation function = to_kind(kind);
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  call.run(activation_backward_call(grad, x, out.view, function), tuning);
  return out.array;
}

nb::object run_softmax(handle x_array, handle temperature, handle out_dtype, handle out_array, handle tuning) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const SoftmaxOptions options = {.temperature = call.number_or_input("temperature", temperature)};
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  call.run(softmax_call(x, out.view, options), tuning);
  return out.array;
}

nb::object run_log_softmax(handle x_array, handle temperature, handle index, handle out_dtype, handle out_array,
                           handle tuning) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const LogSoftmaxOptions options = {.temperature = call.number_or_input("temperature", temperature),
                                     .index = call.optional_input("index", index)};
  const Output out = call.output(out_array, out_dtype, log_softmax_output(x, options));
  call.run(log_softmax_call(x, out.view, options), tuning);
  return out.array;
}

nb::object run_softmax_backward(handle grad_array, handle x_array, handle temperature, handle out_dtype,
                                handle out_array, handle tuning) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView x = call.input("x", x_array);
  const SoftmaxOptions options = {.temperature = call.number_or_input("temperature", temperature)};
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  call.run(softmax_backward_call(grad, x, out.view, options), tuning);
  return out.array;
}

nb::object run_log_softmax_backward(handle grad_array, handle x_array, handle temperature, handle index,
                                    handle out_dtype, handle out_array, handle tuning) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView x = call.input("x", x_array);
  const LogSoftmaxOptions options = {.temperature = call.number_or_input("temperature", temperature),
                                     .index = call.optional_input("index", index)};
  const Output out = call.output(out_array, out_dtype, {x.shape, x.dtype});
  call.run(log_softmax_backward_call(grad, x, out.view, options), tuning);
  return out.array;
}

nb::object run_top_k(handle x_array, handle count, handle index_dtype, handle tuning) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const std::int64_t k = to_int64("k", count);
  const OutputSpec spec = top_k_output(x, k);
  const Output values = call.allocate(spec);
  const Output indices = call.allocate({spec.shape, to_dtype("index_dtype", index_dtype)});
  call.run(top_k_call(x, k, values.view, indices.view), tuning);
  return nb::make_tuple(values.array, indices.array);
}

nb::object run_sample(handle logits_array, handle seeds_array, handle positions_array, handle temperature, handle top_k,
                      handle top_p, handle min_p, handle return_logprobs, handle index_dtype, handle tuning) {
  Invocation call;
  const TensorView logits = call.input("logits", logits_array);
  const auto seeds = call.integer_or_input("seeds", seeds_array, to_64_bits);
  const auto positions = call.integer_or_input("positions", positions_array);
  SampleOptions options = {.temperature = call.number_or_input("temperature", temperature)};
  if (!top_k.is_none()) options.top_k = call.integer_or_input("top_k", top_k);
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
  call.run(sample_call(logits, seeds, positions, tokens.view, options), tuning);
  return options.logprobs ? nb::make_tuple(tokens.array, logprobs) : tokens.array;
}

const Export exports[] = {{"rms_norm", run_rms_norm},
                          {"activation", run_activation},
                          {"softmax", run_softmax},
                          {"log_softmax", run_log_softmax},
                          {"top_k", run_top_k},
                          {"sample", run_sample},
                          {"rms_norm_backward", run_rms_norm_backward},
                          {"activation_backward", run_activation_backward},
                          {"softmax_backward", run_softmax_backward},
                          {"log_softmax_backward", run_log_softmax_backward}};

}  // namespace
}  // namespace samebits::python
