// The Python bindings of the matrix products.
#include "binding/invocation.h"
#include "samebits/grouped_gemm.h"
#include "samebits/merged_gemm.h"

namespace samebits::python {
namespace {

/// The spec of what the activation takes, given that of the result.
OutputSpec preactivation_of(OutputSpec result, const Activation& activation) {
  result.shape[-1] *= is_gated(activation.kind) ? 2 : 1;
  return result;
}

/// `gemm`, or with offsets `grouped_gemm`. If it `keeps` the pre-activation, it returns that too.
nb::object run_product(handle a_array, handle b_array, std::optional<handle> offsets, handle alpha, handle bias,
                       handle activation, handle residual, const OutArguments& wanted, handle tuning, handle workspace,
                       bool keeps = false) {
  Invocation call;
  const Operand a = call.operand("a", a_array);
  const Operand b = call.operand("b", b_array);
  std::optional<RowGroups> groups;
  if (offsets) groups = RowGroups{call.input("offsets", *offsets)};
  GemmOptions options = {
      .alpha = to_float("alpha", alpha),
      .bias = call.optional_input("bias", bias),
      .activation = to_activation(activation),
      .residual = call.optional_input("residual", residual),
      .tuning = to_gemm_tuning(tuning),
      .quantize = call.quantization(wanted),
  };
  const OutputSpec spec = (groups ? grouped_gemm_output : gemm_output)(a, b, options);
  const Output out =
      options.quantize
          ? call.quantized_output(wanted, spec, (groups ? grouped_gemm_out_scales : gemm_out_scales)(a, b, options),
                                  *options.quantize, options.out_scales.emplace())
          : call.output(wanted.out, wanted.out_dtype, spec);
  const Output kept = keeps ? call.allocate(preactivation_of(spec, options.activation)) : Output();
  if (keeps) options.preactivation = kept.view;
  call.run(groups ? grouped_gemm_call(a, b, *groups, out.view, options) : gemm_call(a, b, out.view, options), tuning,
           workspace);
  return keeps ? nb::make_tuple(out.array, kept.array) : out.array;
}

nb::object run_gemm(handle a, handle b, handle alpha, handle bias, handle activation, handle residual, handle out_dtype,
                    handle out_format, handle quantize_scale, handle out, handle tuning, handle workspace) {
  return run_product(a, b, std::nullopt, alpha, bias, activation, residual,
                     {out, out_dtype, out_format, quantize_scale}, tuning, workspace);
}

nb::object run_grouped_gemm(handle a, handle b, handle offsets, handle alpha, handle bias, handle activation,
                            handle residual, handle out_dtype, handle out_format, handle quantize_scale, handle out,
                            handle tuning, handle workspace) {
  return run_product(a, b, offsets, alpha, bias, activation, residual, {out, out_dtype, out_format, quantize_scale},
                     tuning, workspace);
}

nb::object run_gemm_forward(handle a, handle b, handle offsets, handle alpha, handle bias, handle activation,
                            handle residual, handle out_dtype, handle tuning, handle workspace) {
  const nb::object none = nb::none();
  return run_product(a, b, offsets.is_none() ? std::nullopt : std::optional(offsets), alpha, bias, activation, residual,
                     {none, out_dtype, none, none}, tuning, workspace, true);
}

nb::object run_weight_backward(handle grad_array, handle a_array, handle offsets_array, handle alpha, handle residual,
                               handle out_dtype, handle out_array, handle tuning, handle workspace) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView a = call.input("a", a_array);
  const TensorView offsets = call.input("offsets", offsets_array);
  const WeightGradientOptions options = {to_float("alpha", alpha), call.optional_input("residual", residual),
                                         to_gemm_tuning(tuning)};
  const Output out = call.output(out_array, out_dtype, grouped_gemm_weight_backward_output(grad, a, offsets));
  call.run(grouped_gemm_weight_backward_call(grad, a, offsets, out.view, options), tuning, workspace);
  return out.array;
}

template <bool Keeps>
nb::object run_merged_gemm(handle a_array, handle first, handle second, handle third, handle first_bias,
                           handle second_bias, handle third_bias, handle activation, handle out_dtype, handle out_array,
                           handle tuning, handle workspace) {
  Invocation call;
  const Operand a = call.operand("a", a_array);
  if (third.is_none() && !third_bias.is_none())
    fail(Error::Kind::value, "third_bias is given; it needs a third matrix");
  const GemmPart all[] = {
      {call.operand("first", first), call.optional_input("first_bias", first_bias)},
      {call.operand("second", second), call.optional_input("second_bias", second_bias)},
      {third.is_none() ? a : call.operand("third", third), call.optional_input("third_bias", third_bias)}};
  const std::span parts(all, third.is_none() ? 2 : 3);
  MergedGemmOptions options = {to_activation(activation), to_gemm_tuning(tuning)};
  const OutputSpec spec = merged_gemm_output(a, parts, options);
  const Output out = call.output(out_array, out_dtype, spec);
  const Output kept = Keeps ? call.allocate(preactivation_of(spec, options.activation)) : Output();
  if (Keeps) options.preactivation = kept.view;
  call.run(merged_gemm_call(a, parts, out.view, options), tuning, workspace);
  return Keeps ? nb::make_tuple(out.array, kept.array) : out.array;
}

nb::object run_merged_gemm_forward(handle a, handle first, handle second, handle third, handle first_bias,
                                   handle second_bias, handle third_bias, handle activation, handle out_dtype,
                                   handle tuning, handle workspace) {
  return run_merged_gemm<true>(a, first, second, third, first_bias, second_bias, third_bias, activation, out_dtype,
                               nb::none(), tuning, workspace);
}

/// Two products. Both are checked before the first runs.
nb::object run_mlp(handle x_array, handle w_gate, handle w_up, handle w_down, handle activation, handle gate_bias,
                   handle up_bias, handle down_bias, handle residual, handle out_dtype, handle tuning) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const GemmPart gate = {call.operand("w_gate", w_gate), call.optional_input("gate_bias", gate_bias)};
  const GemmPart parts[] = {gate,
                            {w_up.is_none() ? x : call.operand("w_up", w_up), call.optional_input("up_bias", up_bias)}};
  const Operand down = call.operand("w_down", w_down);
  const GemmOptions first = {
      .bias = gate.bias, .activation = to_activation(activation), .tuning = to_gemm_tuning(tuning)};
  const MergedGemmOptions merged = {first.activation, first.tuning};
  const GemmOptions second = {.bias = call.optional_input("down_bias", down_bias),
                              .residual = call.optional_input("residual", residual),
                              .tuning = first.tuning};
  if (x.rank() != 2 || !is_16_bit(x.dtype) || gate.b.data.rank() != 2 || down.data.rank() != 2) {
    fail(Error::Kind::value, "x is ", x.dtype, ' ', x.shape, ", w_gate has shape ", gate.b.data.shape, " and w_down ",
         down.data.shape, "; they must be matrices, and x must be BF16 or FP16");
  }
  if (first.activation.kind == ActivationKind::none) fail(Error::Kind::value, "activation is None; an MLP needs one");
  if (w_up.is_none() && parts[1].bias) fail(Error::Kind::value, "up_bias is given; it needs w_up");

  const Output hidden =
      call.allocate(w_up.is_none() ? gemm_output(x, gate.b, first) : merged_gemm_output(x, parts, merged));
  const Output out = call.output(nb::none(), out_dtype, gemm_output(hidden.view, down, second));
  const Call last = gemm_call(hidden.view, down, out.view, second);
  call.run(w_up.is_none() ? gemm_call(x, gate.b, hidden.view, first) : merged_gemm_call(x, parts, hidden.view, merged),
           tuning);
  call.run(last, tuning);
  return out.array;
}

const Export exports[] = {{"gemm", run_gemm},
                          {"grouped_gemm", run_grouped_gemm},
                          {"merged_gemm", run_merged_gemm<false>},
                          {"mlp", run_mlp},
                          {"gemm_forward", run_gemm_forward},
                          {"merged_gemm_forward", run_merged_gemm_forward},
                          {"grouped_gemm_weight_backward", run_weight_backward}};

}  // namespace
}  // namespace samebits::python
