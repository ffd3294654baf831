// Looks rows up in a table, and sums their gradients back into one. docs/embedding.md has the details.
//
// Values are BF16, FP16 or FP32, in any mix, and every last axis has stride 1. `ids` is int32 or int64, in any shape.
// The CPU refuses an id outside the table. A GPU, whose ids the host never reads, gives NaN for it and no gradient.
#pragma once

#include <cstdint>
#include <optional>

#include "samebits/call.h"
#include "samebits/tensor.h"

namespace samebits {

/// `weight` is `[V, D]`. `out` has the shape of `ids` and then D.
Call embedding_call(const TensorView& ids, const TensorView& weight, const MutableTensorView& out);
inline void embedding(const TensorView& ids, const TensorView& weight, const MutableTensorView& out,
                      const Execution& execution = {}) {
  embedding_call(ids, weight, out).run(execution);
}
OutputSpec embedding_output(const TensorView& ids, const TensorView& weight);

/// The row that `padding_idx` names in a table of `rows`. A negative one counts from the end.
std::int64_t padding_row(std::int64_t padding_idx, std::int64_t rows);

/// Writes all of `out`, which is `[V, D]`. Each row is the sum of its id's rows of `grad`, added in FP32 in the order
/// of the tokens and rounded once. The row of `padding_idx` is 0. A GPU needs a workspace.
Call embedding_backward_call(const TensorView& grad, const TensorView& ids, const MutableTensorView& out,
                             std::optional<std::int64_t> padding_idx = std::nullopt);
inline void embedding_backward(const TensorView& grad, const TensorView& ids, const MutableTensorView& out,
                               std::optional<std::int64_t> padding_idx = std::nullopt,
                               const Execution& execution = {}) {
  embedding_backward_call(grad, ids, out, padding_idx).run(execution);
}

}  // namespace samebits
