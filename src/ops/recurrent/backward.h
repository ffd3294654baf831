// What the host code of the recurrent operators' backward passes shares.
#pragma once

#include "common/checks.h"
#include "ops/recurrent/totals.h"
#include "runtime/plan.h"
#include "samebits/sequences.h"

namespace samebits::ops::recurrent {

/// The forward call's options as a backward pass takes them: it writes no state. Snapshots are refused.
SequenceOptions read_only(SequenceOptions options);

/// For an input that takes the place of an output in the forward call's checks. It is never written.
inline MutableTensorView as_mutable(const TensorView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device};
}

/// Checks the gradient of an optional vector, which is given just if the vector is.
Destination destination(const char* name, const std::optional<MutableTensorView>& gradient, const char* vector_name,
                        const std::optional<TensorView>& vector);

/// Computes the totals on the CPU, or plans their kernel.
void add_partials(const Totals& totals, runtime::Plan& plan);

}  // namespace samebits::ops::recurrent
