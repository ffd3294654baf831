// The Python binding of `gdn_decode`, `gdn_prefill` and `gdn_backward`.
#include "binding/invocation.h"
#include "samebits/gdn.h"

namespace samebits::python {
namespace {

nb::object run_gdn(decltype(gdn_decode_call)* make_call, handle q_array, handle k_array, handle v_array, handle g_array,
                   handle beta_array, handle state_array, handle a_log, handle dt_bias, handle offsets, handle slots,
                   handle has_state, handle snapshots, handle snapshot_slots, handle update_state, handle l2norm,
                   handle scale, handle out_array, handle tuning, handle workspace) {
  Invocation call;
  const TensorView q = call.input("q", q_array);
  const TensorView k = call.input("k", k_array);
  const TensorView v = call.input("v", v_array);
  const TensorView g = call.input("g", g_array);
  const TensorView beta = call.input("beta", beta_array);
  const GdnOptions options = {
      .a_log = call.optional_input("a_log", a_log),
      .dt_bias = call.optional_input("dt_bias", dt_bias),
      .sequences = call.sequences(offsets, slots, has_state, snapshots, snapshot_slots, update_state),
      .l2norm = to_flag("l2norm", l2norm),
      .scale = unless_none(to_float, "scale", scale),
      .tuning = {.split = tuned(tuning, "split")},
  };
  const MutableTensorView state = call.state(state_array, options.sequences);
  const Output out = call.output(out_array, nb::none(), {v.shape, v.dtype});
  call.run(make_call(q, k, v, g, beta, state, out.view, options), tuning, workspace);
  return out.array;
}

nb::object run_gdn_decode(handle q, handle k, handle v, handle g, handle beta, handle state, handle a_log,
                          handle dt_bias, handle offsets, handle slots, handle has_state, handle snapshots,
                          handle snapshot_slots, handle update_state, handle l2norm, handle scale, handle out,
                          handle tuning) {
  return run_gdn(gdn_decode_call, q, k, v, g, beta, state, a_log, dt_bias, offsets, slots, has_state, snapshots,
                 snapshot_slots, update_state, l2norm, scale, out, tuning, nb::none());
}

nb::object run_gdn_prefill(handle q, handle k, handle v, handle g, handle beta, handle state, handle a_log,
                           handle dt_bias, handle offsets, handle slots, handle has_state, handle update_state,
                           handle l2norm, handle scale, handle out, handle tuning, handle workspace) {
  return run_gdn(gdn_prefill_call, q, k, v, g, beta, state, a_log, dt_bias, offsets, slots, has_state, nb::none(),
                 nb::none(), update_state, l2norm, scale, out, tuning, workspace);
}

nb::object run_gdn_backward(handle grad_array, handle q_array, handle k_array, handle v_array, handle g_array,
                            handle beta_array, handle state_array, handle a_log, handle dt_bias, handle offsets,
                            handle slots, handle has_state, handle l2norm, handle scale, handle tuning,
                            handle workspace) {
  Invocation call;
  const TensorView q = call.input("q", q_array);
  const TensorView k = call.input("k", k_array);
  const TensorView v = call.input("v", v_array);
  const TensorView g = call.input("g", g_array);
  const TensorView beta = call.input("beta", beta_array);
  const TensorView state = call.input("state", state_array);
  const TensorView grad = call.input("grad", grad_array);
  const GdnOptions options = {
      .a_log = call.optional_input("a_log", a_log),
      .dt_bias = call.optional_input("dt_bias", dt_bias),
      .sequences = call.sequences(offsets, slots, has_state, nb::none(), nb::none(), Py_False),
      .l2norm = to_flag("l2norm", l2norm),
      .scale = unless_none(to_float, "scale", scale),
  };
  nb::list results;
  const auto like = [&](const TensorView& input) {
    const Output result = call.allocate({input.shape, input.dtype});
    results.append(result.array);
    return result.view;
  };
  GdnGradients gradients = {like(q), like(k), like(v), like(g), like(beta)};
  if (options.a_log) gradients.a_log = like(*options.a_log);
  if (options.dt_bias) gradients.dt_bias = like(*options.dt_bias);
  call.run(gdn_backward_call(grad, q, k, v, g, beta, state, gradients, options), tuning, workspace);
  return nb::tuple(results);
}

const Export exports[] = {
    {"gdn_decode", run_gdn_decode}, {"gdn_prefill", run_gdn_prefill}, {"gdn_backward", run_gdn_backward}};

}  // namespace
}  // namespace samebits::python
