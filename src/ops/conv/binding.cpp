// The Python binding of `causal_conv1d` and its backward pass.
#include "binding/invocation.h"
#include "samebits/conv.h"

namespace samebits::python {
namespace {

nb::object run_causal_conv1d(handle x_array, handle weight_array, handle state_array, handle bias, handle activation,
                             handle offsets, handle slots, handle has_state, handle snapshots, handle snapshot_slots,
                             handle update_state, handle out_array, handle tuning) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const TensorView weight = call.input("weight", weight_array);
  const CausalConv1dOptions options = {
      .bias = call.optional_input("bias", bias),
      .activation = to_activation(activation),
      .sequences = call.sequences(offsets, slots, has_state, snapshots, snapshot_slots, update_state),
  };
  const MutableTensorView state = call.state(state_array, options.sequences);
  const Output out = call.output(out_array, nb::none(), {x.shape, x.dtype});
  call.run(causal_conv1d_call(x, weight, state, out.view, options), tuning);
  return out.array;
}

nb::object run_backward(handle grad_array, handle x_array, handle weight_array, handle state_array, handle bias,
                        handle activation, handle offsets, handle slots, handle has_state, handle tuning,
                        handle workspace) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  const TensorView weight = call.input("weight", weight_array);
  const TensorView state = call.input("state", state_array);
  const TensorView grad = call.input("grad", grad_array);
  const CausalConv1dOptions options = {
      .bias = call.optional_input("bias", bias),
      .activation = to_activation(activation),
      .sequences = call.sequences(offsets, slots, has_state, nb::none(), nb::none(), Py_False),
  };
  nb::list results;
  const auto like = [&](const TensorView& input) {
    const Output result = call.allocate({input.shape, input.dtype});
    results.append(result.array);
    return result.view;
  };
  CausalConv1dGradients gradients = {like(x), like(weight)};
  if (options.bias) gradients.bias = like(*options.bias);
  call.run(causal_conv1d_backward_call(grad, x, weight, state, gradients, options), tuning, workspace);
  return nb::tuple(results);
}

const Export exports[] = {{"causal_conv1d", run_causal_conv1d}, {"causal_conv1d_backward", run_backward}};

}  // namespace
}  // namespace samebits::python
