// The Python binding of `rope` and its backward pass.
#include "samebits/rope.h"

#include "binding/invocation.h"

namespace samebits::python {
namespace {

const Imported rotary_type("samebits.ops.rope", "Rotary");

Rotary to_rotary(handle value) {
  if (!nb::isinstance(value, *rotary_type)) wrong_type("rotary", value, "a samebits.Rotary");
  const auto read = [&](auto convert, const char* field) { return convert({"rotary", field}, value.attr(field)); };
  const auto optional = [&](const char* field) { return unless_none(to_double, {"rotary", field}, value.attr(field)); };
  using enum RopeScaling;
  const nb::object scaling = value.attr("scaling");
  return {.dim = read(to_int, "dim"),
          .base = read(to_double, "base"),
          .interleaved = read(to_flag, "interleaved"),
          .scaling = scaling.is_none()
                         ? none
                         : to_choice<RopeScaling>({"rotary", "scaling"}, scaling,
                                                  {{"linear", linear}, {"llama3", llama3}, {"yarn", yarn}}),
          .factor = read(to_double, "factor"),
          .original_length = read(to_int64, "original_length"),
          .slow_turns = read(to_double, "slow_turns"),
          .fast_turns = optional("fast_turns"),
          .truncate = read(to_flag, "truncate"),
          .attention_factor = optional("attention_factor")};
}

/// A plain array, or a `Quantized` whose scale goes to `scale`.
MutableTensorView to_cache(Invocation& call, const char* name, handle cache, std::optional<TensorView>& scale) {
  if (!is_quantized(cache)) return call.updated(name, cache);
  if (const Format format = to_format({name, "format"}, cache.attr("format")); format != Format::fp8_tensor) {
    fail(Error::Kind::unsupported, name, " has format ", format, "; a cache must be plain or fp8_tensor");
  }
  scale = call.input({name, "scale"}, cache.attr("scale"));
  return call.updated({name, "data"}, cache.attr("data"));
}

nb::object run_rope(handle q_array, handle k_array, handle positions_array, handle rotary, handle q_weight,
                    handle k_weight, handle eps, handle weight_offset, handle v, handle k_cache, handle v_cache,
                    handle slots, handle tuning) {
  Invocation call;
  const TensorView q = call.input("q", q_array);
  const TensorView k = call.input("k", k_array);
  const TensorView positions = call.input("positions", positions_array);
  RopeOptions options = {.q_weight = call.optional_input("q_weight", q_weight),
                         .k_weight = call.optional_input("k_weight", k_weight),
                         .eps = to_float("eps", eps),
                         .weight_offset = to_float("weight_offset", weight_offset)};
  if (!v.is_none() || !k_cache.is_none() || !v_cache.is_none() || !slots.is_none()) {
    if (v.is_none() || k_cache.is_none() || v_cache.is_none() || slots.is_none()) {
      fail(Error::Kind::value, "only some of v, k_cache, v_cache and slots are given; they must come together");
    }
    RopeCache& cache = options.cache.emplace(RopeCache{call.input("v", v), {}, {}, call.input("slots", slots)});
    cache.keys = to_cache(call, "k_cache", k_cache, cache.key_scale);
    cache.values = to_cache(call, "v_cache", v_cache, cache.value_scale);
  }

  const Output q_out = call.allocate({q.shape, q.dtype});
  const Output k_out = options.cache ? Output() : call.allocate({k.shape, k.dtype});
  if (!options.cache) options.k_out = k_out.view;
  call.run(rope_call(q, k, positions, to_rotary(rotary), q_out.view, options), tuning);
  return options.cache ? q_out.array : nb::make_tuple(q_out.array, k_out.array);
}

nb::object run_rope_backward(handle grad_q_array, handle grad_k_array, handle positions_array, handle rotary, handle q,
                             handle k, handle q_weight, handle k_weight, handle eps, handle weight_offset,
                             handle frozen_weights, handle workspace, handle tuning) {
  Invocation call;
  const TensorView grad_q = call.input("grad_q", grad_q_array);
  const TensorView grad_k = call.input("grad_k", grad_k_array);
  const TensorView positions = call.input("positions", positions_array);
  std::optional<RopeNorms> norms;
  Output grad_weights[] = {{nb::none(), {}}, {nb::none(), {}}};
  if (!q.is_none() || !k.is_none() || !q_weight.is_none() || !k_weight.is_none()) {
    if (q.is_none() || k.is_none() || q_weight.is_none() || k_weight.is_none()) {
      fail(Error::Kind::value, "only some of q, k, q_weight and k_weight are given; they must come together");
    }
    norms = {call.input("q", q),
             call.input("k", k),
             call.input("q_weight", q_weight),
             call.input("k_weight", k_weight),
             to_float("eps", eps),
             to_float("weight_offset", weight_offset)};
    if (!to_flag("frozen_weights", frozen_weights)) {
      grad_weights[0] = call.allocate({norms->q_weight.shape, norms->q_weight.dtype});
      grad_weights[1] = call.allocate({norms->k_weight.shape, norms->k_weight.dtype});
      norms->grad_q_weight = grad_weights[0].view;
      norms->grad_k_weight = grad_weights[1].view;
    }
  }
  const Output q_out = call.allocate({grad_q.shape, grad_q.dtype});
  const Output k_out = call.allocate({grad_k.shape, grad_k.dtype});
  call.run(rope_backward_call(grad_q, grad_k, positions, to_rotary(rotary), q_out.view, k_out.view, norms), tuning,
           workspace);
  return nb::make_tuple(q_out.array, k_out.array, grad_weights[0].array, grad_weights[1].array);
}

const Export exports[] = {{"rope", run_rope}, {"rope_backward", run_rope_backward}};

}  // namespace
}  // namespace samebits::python
