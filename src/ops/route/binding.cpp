// The Python binding of `route` and its backward pass.
#include "samebits/route.h"

#include "binding/invocation.h"

namespace samebits::python {
namespace {

Scoring to_scoring(handle scoring) {
  return to_choice<Scoring>("scoring", scoring, {{"softmax", Scoring::softmax}, {"sigmoid", Scoring::sigmoid}});
}

nb::object run_route(handle logits_array, handle count, handle scoring, handle normalize, handle scale, handle bias,
                     handle groups, handle top_groups, handle index_dtype, handle tuning) {
  Invocation call;
  const TensorView logits = call.input("logits", logits_array);
  const RouteOptions options = {.scoring = to_scoring(scoring),
                                .normalize = to_flag("normalize", normalize),
                                .scale = to_float("scale", scale),
                                .bias = call.optional_input("bias", bias),
                                .groups = to_int("groups", groups),
                                .top_groups = to_int("top_groups", top_groups)};
  const int k = to_int("k", count);
  if (k < 1 || k > 32) fail(Error::Kind::value, "k is ", k, "; it must be from 1 to 32");
  const Dims shape = {logits.rank() > 0 ? logits.shape[0] : 1, k};
  const Output weights = call.allocate({shape, DType::f32});
  const Output ids = call.allocate({shape, to_dtype("index_dtype", index_dtype)});
  call.run(route_call(logits, weights.view, ids.view, options), tuning);
  return nb::make_tuple(weights.array, ids.array);
}

nb::object run_route_backward(handle grad_array, handle logits_array, handle ids_array, handle scoring,
                              handle normalize, handle scale, handle tuning) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView logits = call.input("logits", logits_array);
  const TensorView ids = call.input("ids", ids_array);
  const RouteOptions options = {to_scoring(scoring), to_flag("normalize", normalize), to_float("scale", scale)};
  const Output out = call.allocate({logits.shape, logits.dtype});
  call.run(route_backward_call(grad, logits, ids, out.view, options), tuning);
  return out.array;
}

const Export exports[] = {{"route", run_route}, {"route_backward", run_route_backward}};

}  // namespace
}  // namespace samebits::python
