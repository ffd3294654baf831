// From a router's logits to each token's experts. docs/moe.md has the details.
#pragma once

#include <optional>

#include "samebits/call.h"
#include "samebits/tensor.h"

namespace samebits {

/// What turns logits into the experts' scores.
enum class Scoring : unsigned char { softmax, sigmoid };

struct RouteOptions {
  Scoring scoring = Scoring::softmax;
  bool normalize = true;  ///< divides the chosen experts' scores by their sum
  float scale = 1;        ///< then multiplies them
  // These three are for `sigmoid` alone.
  std::optional<TensorView> bias =
      std::nullopt;    ///< `[E]`: added to the scores for the choice, and not for the weights
  int groups = 1;      ///< of equal size, at most 32
  int top_groups = 1;  ///< only the groups whose two best choices have the highest sums keep their experts
};

/// Picks each token's k best experts, best first, and weighs them, in one launch. Ties go to the lowest index.
///
/// `logits` is `[tokens, E]` in BF16, FP16 or FP32, with E up to 1024. `weights` is FP32 and `ids` is int32 or int64,
/// both `[tokens, k]` with k from 1 to 32. All may have any strides. A token's bits depend on its own logits alone, and
/// the CPU returns every GPU's.
Call route_call(const TensorView& logits, const MutableTensorView& weights, const MutableTensorView& ids,
                const RouteOptions& options = {});
inline void route(const TensorView& logits, const MutableTensorView& weights, const MutableTensorView& ids,
                  const RouteOptions& options = {}, const Execution& execution = {}) {
  route_call(logits, weights, ids, options).run(execution);
}

/// The gradient of the logits, given that of the `weights`, and the `ids` that `route` chose with these options.
///
/// `grad` is FP32, and `out` is like `logits` in any of their types. The choice has no gradient, and so neither has the
/// bias. Each id is held to [0, E). A token's bits depend on its own rows alone, and the CPU returns every GPU's.
Call route_backward_call(const TensorView& grad, const TensorView& logits, const TensorView& ids,
                         const MutableTensorView& out, const RouteOptions& options = {});
inline void route_backward(const TensorView& grad, const TensorView& logits, const TensorView& ids,
                           const MutableTensorView& out, const RouteOptions& options = {},
                           const Execution& execution = {}) {
  route_backward_call(grad, logits, ids, out, options).run(execution);
}

}  // namespace samebits
