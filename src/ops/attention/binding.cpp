// The Python binding of `attention` and its backward pass.
#include "binding/invocation.h"
#include "samebits/attention.h"

namespace samebits::python {
namespace {

Window to_window(handle value) {
  if (value.is_none()) return {};
  if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) wrong_type("window", value, "a pair (left, right)");
  if (nb::len(value) != 2) {
    fail(Error::Kind::value, "window is ", nb::repr(value).c_str(), "; it must be a pair (left, right)");
  }
  return {.left = unless_none(to_int64, "window[0]", value[0]), .right = unless_none(to_int64, "window[1]", value[1])};
}

/// The arguments that both passes take: the mask, the softmax and the sequences.
struct SharedArguments {
  handle causal, window, align, scale, sinks, softcap, q_offsets, kv_offsets, q_lens, kv_lens, q_starts, kv_starts;
};

AttentionOptions to_options(Invocation& call, const SharedArguments& given) {
  return {
      .causal = to_flag("causal", given.causal),
      .window = to_window(given.window),
      .align = to_choice<Align>("align", given.align,
                                {{"bottom_right", Align::bottom_right}, {"top_left", Align::top_left}}),
      .scale = unless_none(to_float, "scale", given.scale),
      .sinks = call.optional_input("sinks", given.sinks),
      .softcap = unless_none(to_float, "softcap", given.softcap),
      .q_offsets = call.optional_input("q_offsets", given.q_offsets),
      .kv_offsets = call.optional_input("kv_offsets", given.kv_offsets),
      .q_lens = call.optional_input("q_lens", given.q_lens),
      .kv_lens = call.optional_input("kv_lens", given.kv_lens),
      .q_starts = call.optional_input("q_starts", given.q_starts),
      .kv_starts = call.optional_input("kv_starts", given.kv_starts),
  };
}

nb::object run_attention(handle q_array, handle k_array, handle v_array, handle causal, handle window, handle align,
                         handle scale, handle sinks, handle softcap, handle q_offsets, handle kv_offsets, handle q_lens,
                         handle kv_lens, handle page_table, handle q_starts, handle kv_starts, handle kv_positions,
                         handle /*max_q_len*/, handle out_dtype, handle out_scale, handle return_lse,
                         handle return_amax, handle out_array, handle tuning, handle workspace) {
  Invocation call;
  const Operand q = call.operand("q", q_array);
  const Operand k = call.operand("k", k_array);
  const Operand v = call.operand("v", v_array);
  AttentionOptions options = to_options(call, {causal, window, align, scale, sinks, softcap, q_offsets, kv_offsets,
                                               q_lens, kv_lens, q_starts, kv_starts});
  options.page_table = call.optional_input("page_table", page_table);
  options.kv_positions = call.optional_input("kv_positions", kv_positions);
  if (!out_scale.is_none()) options.out_scale = call.number_or_input("out_scale", out_scale);
  options.tuning = {
      .cluster = tuned(tuning, "cluster"), .split = tuned(tuning, "split"), .query_tile = tuned(tuning, "query_tile")};

  const OutputSpec spec = attention_output(q, k, v);
  const Output out = call.output(out_array, out_dtype, spec);
  nb::object lse;
  nb::object amax;
  if (to_flag("return_lse", return_lse)) {
    const Output output = call.allocate(attention_lse(q));
    lse = output.array;
    options.lse = output.view;
  }
  if (to_flag("return_amax", return_amax)) {
    const Output output = call.allocate({{}, DType::f32});
    amax = output.array;
    options.amax = output.view;
  }
  call.run(attention_call(q, k, v, out.view, options), tuning, workspace);

  if (options.lse && options.amax) return nb::make_tuple(out.array, lse, amax);
  if (options.lse || options.amax) return nb::make_tuple(out.array, options.lse ? lse : amax);
  return out.array;
}

nb::object run_attention_backward(handle grad_array, handle q, handle k, handle v, handle result, handle lse,
                                  handle grad_lse, handle causal, handle window, handle align, handle scale,
                                  handle sinks, handle softcap, handle q_offsets, handle kv_offsets, handle q_lens,
                                  handle kv_lens, handle q_starts, handle kv_starts, handle tuning, handle workspace) {
  Invocation call;
  const AttentionSaved saved = {call.input("q", q), call.input("k", k), call.input("v", v),
                                call.input("result", result), call.input("lse", lse)};
  const AttentionResultGradients grad = {call.input("grad", grad_array), call.optional_input("grad_lse", grad_lse)};
  const AttentionOptions options = to_options(call, {causal, window, align, scale, sinks, softcap, q_offsets,
                                                     kv_offsets, q_lens, kv_lens, q_starts, kv_starts});

  const auto like = [&](const TensorView& input) { return call.allocate({input.shape, input.dtype}); };
  const Output grad_q = like(saved.q);
  const Output grad_k = like(saved.k);
  const Output grad_v = like(saved.v);
  AttentionInputGradients gradients = {grad_q.view, grad_k.view, grad_v.view};
  nb::object grad_sinks = nb::none();
  if (options.sinks) {
    const Output output = like(*options.sinks);
    grad_sinks = output.array;
    gradients.sinks = output.view;
  }
  call.run(attention_backward_call(grad, saved, gradients, options), tuning, workspace);
  return nb::make_tuple(grad_q.array, grad_k.array, grad_v.array, grad_sinks);
}

const Export exports[] = {{"attention", run_attention}, {"attention_backward", run_attention_backward}};

}  // namespace
}  // namespace samebits::python
