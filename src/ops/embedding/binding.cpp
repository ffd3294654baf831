// The Python binding of `embedding` and its backward pass.
#include "samebits/embedding.h"

#include "binding/invocation.h"

namespace samebits::python {
namespace {

nb::object run_embedding(handle ids_array, handle weight_array, handle padding_idx, handle out_dtype, handle out_array,
                         handle tuning) {
  Invocation call;
  const TensorView ids = call.input("ids", ids_array);
  const TensorView weight = call.input("weight", weight_array);
  const OutputSpec spec = embedding_output(ids, weight);
  // Only the backward pass uses it, but a bad one is refused here already.
  if (!padding_idx.is_none()) padding_row(to_int64("padding_idx", padding_idx), weight.shape[0]);
  const Output out = call.output(out_array, out_dtype, spec);
  call.run(embedding_call(ids, weight, out.view), tuning);
  return out.array;
}

nb::object run_embedding_backward(handle grad_array, handle ids_array, handle num_embeddings, handle padding_idx,
                                  handle out_dtype, handle out_array, handle workspace, handle tuning) {
  Invocation call;
  const TensorView grad = call.input("grad", grad_array);
  const TensorView ids = call.input("ids", ids_array);
  const int rows = to_int("num_embeddings", num_embeddings);
  if (rows < 0) fail(Error::Kind::value, "num_embeddings is ", rows, "; it must not be negative");
  if (grad.rank() == 0) fail(Error::Kind::value, "grad has shape ", grad.shape, "; it must have an axis");
  const Dims shape = {rows, grad.shape[-1]};
  const Output out = call.output(out_array, out_dtype, {shape, grad.dtype});
  if (out.view.shape != shape) fail(Error::Kind::value, "out has shape ", out.view.shape, "; it must be ", shape);
  call.run(embedding_backward_call(grad, ids, out.view, unless_none(to_int64, "padding_idx", padding_idx)), tuning,
           workspace);
  return out.array;
}

const Export exports[] = {{"embedding", run_embedding}, {"embedding_backward", run_embedding_backward}};

}  // namespace
}  // namespace samebits::python
