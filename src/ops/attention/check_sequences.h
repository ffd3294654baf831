// The rules for where a call's sequences lie (dense, packed or paged) and for its mask.
#pragma once

#include "ops/attention/spec.h"
#include "samebits/attention.h"

namespace samebits::ops::attention {

/// A packed view gains a first axis of extent 1, and the LSE a last one.
template <class Void>
View4 view4(const BasicTensorView<Void>& view, bool packed) {
  View4 result = {const_cast<void*>(view.data), view.dtype, {1, 1, 1, 1}, {0, 1, 1, 1}};
  const int first = packed ? 1 : 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    result.shape[first + axis] = view.shape[axis];
    result.stride[first + axis] = view.strides[axis];
  }
  if (result.shape[3] == 1) result.stride[3] = 1;
  return result;
}

// `q` and `k` have passed `attention_output`. An index array that is given tests true even if its pointer is null, as
// it is in an empty array and in a query for kernels or workspace.

Sequences describe_sequences(const TensorView& q, const TensorView& k, const AttentionOptions& options);

/// Follows `describe_sequences`.
Pages describe_pages(const TensorView& k, const AttentionOptions& options);

}  // namespace samebits::ops::attention
