// The rules for where a call's sequences lie (dense, packed or paged) and for its mask.
#pragma once

#include "ops/attention/spec.h"
#include "samebits/attention.h"

namespace samebits::ops::attention {

// `q` and `k` have passed `attention_output`. An index array that is given tests true even if its pointer is null, as
// it is in an empty array and in a query for kernels or workspace.

Sequences describe_sequences(const TensorView& q, const TensorView& k, const AttentionOptions& options);

/// Follows `describe_sequences`.
Pages describe_pages(const TensorView& k, const AttentionOptions& options);

}  // namespace samebits::ops::attention
