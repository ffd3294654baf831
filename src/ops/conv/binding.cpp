// The Python binding of `causal_conv1d`.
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

const Export exports[] = {{"causal_conv1d", run_causal_conv1d}};

}  // namespace
}  // namespace samebits::python
