// The Python binding of `route`.
#include "samebits/route.h"

#include "binding/invocation.h"

namespace samebits::python {
namespace {

nb::object run_route(handle logits_array, handle count, handle scoring, handle normalize, handle scale, handle bias,
                     handle groups, handle top_groups, handle index_dtype, handle tuning) {
  Invocation call;
  const TensorView logits = call.input("logits", logits_array);
  const RouteOptions options = {
      .scoring = to_choice<Scoring>("scoring", scoring, {{"softmax", Scoring::softmax}, {"sigmoid", Scoring::sigmoid}}),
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

const Export exports[] = {{"route", run_route}};

}  // namespace
}  // namespace samebits::python
