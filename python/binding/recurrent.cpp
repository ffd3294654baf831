// Gated DeltaNet and its convolution. samebits/_recurrent.py documents them.
#include "call.h"
#include "module.h"
#include "samebits/conv.h"
#include "samebits/gdn.h"

namespace samebits::python {
namespace {

using nb::handle;

SequenceOptions to_sequences(Call& call, handle offsets, handle slots, handle has_state, handle snapshots,
                             handle snapshot_slots, handle update_state) {
  return {.offsets = call.optional_input("offsets", offsets),
          .slots = call.optional_input("slots", slots),
          .has_state = call.optional_input("has_state", has_state),
          .snapshots = snapshots.is_none() ? std::nullopt : std::optional(call.updated("snapshots", snapshots)),
          .snapshot_slots = call.optional_input("snapshot_slots", snapshot_slots),
          .update_state = to_flag("update_state", update_state)};
}

MutableTensorView to_state(Call& call, handle state, const SequenceOptions& sequences) {
  return call.updated("state", state, sequences.update_state || sequences.snapshot_slots);
}

nb::object run_gdn(handle prefill, handle q_array, handle k_array, handle v_array, handle g_array, handle beta_array,
                   handle state_array, handle a_log, handle dt_bias, handle offsets, handle slots, handle has_state,
                   handle snapshots, handle snapshot_slots, handle update_state, handle l2norm, handle scale,
                   handle out_array, handle tuning) {
  Call call;
  const TensorView q = call.input("q", q_array);
  const TensorView k = call.input("k", k_array);
  const TensorView v = call.input("v", v_array);
  const TensorView g = call.input("g", g_array);
  const TensorView beta = call.input("beta", beta_array);
  const GdnOptions options = {
      .a_log = call.optional_input("a_log", a_log),
      .dt_bias = call.optional_input("dt_bias", dt_bias),
      .sequences = to_sequences(call, offsets, slots, has_state, snapshots, snapshot_slots, update_state),
      .l2norm = to_flag("l2norm", l2norm),
      .scale = unless_none(to_float, "scale", scale),
      .tuning = {.split = tuned(tuning, "split")},
  };
  const MutableTensorView state = to_state(call, state_array, options.sequences);
  const Output out = call.output(out_array, nb::none(), {v.shape, v.dtype});
  const bool in_chunks = to_flag("prefill", prefill);
  const auto gdn = in_chunks ? gdn_prefill : gdn_decode;
  call.run([&] { return in_chunks ? gdn_prefill_workspace_bytes(q, k, v, g, beta, state, out.view, options) : 0; },
           [&](const Execution& execution) { gdn(q, k, v, g, beta, state, out.view, options, execution); },
           tuned(tuning, "max_sms"));
  return out.array;
}

nb::object run_conv(handle x_array, handle weight_array, handle state_array, handle bias, handle activation,
                    handle offsets, handle slots, handle has_state, handle snapshots, handle snapshot_slots,
                    handle update_state, handle out_array, handle tuning) {
  Call call;
  const TensorView x = call.input("x", x_array);
  const TensorView weight = call.input("weight", weight_array);
  const CausalConv1dOptions options = {
      .bias = call.optional_input("bias", bias),
      .activation = to_activation(activation),
      .sequences = to_sequences(call, offsets, slots, has_state, snapshots, snapshot_slots, update_state),
  };
  const MutableTensorView state = to_state(call, state_array, options.sequences);
  const Output out = call.output(out_array, nb::none(), {x.shape, x.dtype});
  call.run([] { return std::size_t{0}; },
           [&](const Execution& execution) { causal_conv1d(x, weight, state, out.view, options, execution); },
           tuned(tuning, "max_sms"));
  return out.array;
}

}  // namespace

void define_recurrent(nb::module_& module) {
  define(module, "gdn", run_gdn);
  define(module, "causal_conv1d", run_conv);
}

}  // namespace samebits::python
