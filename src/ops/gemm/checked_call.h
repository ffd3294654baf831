#pragma once

#include <cstddef>

#include "ops/gemm/check.h"

namespace samebits::ops::gemm {

/// `gemm_workspace_bytes` and `gemm`, or the grouped pair, under one check of the arguments. It is for callers that
/// find a workspace for each call, and refers to their arguments.
class CheckedCall {
 public:
  explicit CheckedCall(const Call& call);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  /// Checks the pointers and the workspace first.
  void run(const Execution& execution, Groundwork groundwork = {}) const;

 private:
  Call call_;
  Dims shape_;       // of the result's values
  bool two_steps_;   // the product, and then `quantize`
  Problem problem_;  // unless there are two steps
  std::size_t workspace_bytes_;
};

}  // namespace samebits::ops::gemm
