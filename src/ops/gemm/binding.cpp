// The Python binding of `gemm` and `grouped_gemm`.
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

const Export exports[] = {{"gemm", run_gemm},
                          {"grouped_gemm", run_grouped_gemm},
                          {"merged_gemm", run_merged_gemm<false>},
                          {"gemm_forward", run_gemm_forward},
                          {"merged_gemm_forward", run_merged_gemm_forward},
                          {"grouped_gemm_weight_backward", run_weight_backward}};

}  // namespace
}  // namespace samebits::python
