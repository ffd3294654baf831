// The Python binding of `moe` and `moe_sum`.
#include "binding/invocation.h"
#include "samebits/moe.h"

namespace samebits::python {
namespace {

nb::object run_moe(handle x_array, handle w_gate_up, handle w_down, handle expert_ids, handle expert_weights,
                   handle activation, handle gate_up_bias, handle down_bias, handle hidden_scale, handle out_dtype,
                   handle out_array, handle tuning, handle workspace) {
  Invocation call;
  const Operand x = call.operand("x", x_array);
  const Experts experts = {call.operand("w_gate_up", w_gate_up), call.operand("w_down", w_down)};
  const Routing routing = {call.input("expert_ids", expert_ids), call.input("expert_weights", expert_weights)};
  MoeOptions options = {.activation = to_activation(activation),
                        .gate_up_bias = call.optional_input("gate_up_bias", gate_up_bias),
                        .down_bias = call.optional_input("down_bias", down_bias),
                        .tuning = to_gemm_tuning(tuning)};
  call.optional_scale(options.hidden_scale, "hidden_scale", hidden_scale);
  const Output out = call.output(out_array, out_dtype, moe_output(x));
  call.run(moe_call(x, experts, routing, out.view, options), tuning, workspace);
  return out.array;
}

nb::object run_moe_sum(handle results_array, handle weights_array, handle out_dtype) {
  Invocation call;
  const TensorView results = call.input("results", results_array);
  const TensorView weights = call.input("weights", weights_array);
  const Dims shape = results.rank() == 3 ? Dims{results.shape[0], results.shape[2]} : Dims{0};
  const Output out = call.output(nb::none(), out_dtype, {shape, results.dtype});
  call.run(moe_sum_call(results, weights, out.view), nb::none());
  return out.array;
}

const Export exports[] = {{"moe", run_moe}, {"moe_sum", run_moe_sum}};

}  // namespace
}  // namespace samebits::python
