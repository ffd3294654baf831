#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "samebits/call.h"
#include "samebits/scan_op.h"
#include "samebits/tensor.h"

namespace samebits {

struct ScanOptions {
  ScanOp op = ScanOp::sum;
  int axis = -1;
  bool exclusive = false;  ///< an element's result leaves the element itself out
  bool reverse = false;    ///< from the end of the axis to its start
  /// Combined, on the left, into every result: a number, or one element of the output's type on the device. By default
  /// it is the operator's identity.
  std::variant<std::monostate, std::int64_t, double, TensorView> init = {};
  /// int32 or int64 `[segments + 1]`, never decreasing. Every row starts anew at each of these positions on the axis.
  std::optional<TensorView> offsets = {};
  /// int32 or int64, in the shape of `x` or as `[length of the axis]`. A row starts anew wherever its key changes.
  std::optional<TensorView> keys = {};
};

/// The running sums, products, minima, maxima or log-sum-exps of `x` along an axis.
///
/// `x` is BF16, FP16, FP32, FP64, an integer or boolean. `out` has its shape, and may be `x` itself. Both may have any
/// strides. Floats are accumulated in FP32, or in FP64 if `out` is; integers wrap in the type of `out`, which must hold
/// every value of that of `x`. The CPU and the GPU return the same bits. For your own operator, see scan.cuh.
Call scan_call(const TensorView& x, const MutableTensorView& out, const ScanOptions& options = {});
inline void scan(const TensorView& x, const MutableTensorView& out, const ScanOptions& options = {},
                 const Execution& execution = {}) {
  scan_call(x, out, options).run(execution);
}

/// The shape and type of `x`. Booleans give int64.
OutputSpec scan_output(const TensorView& x, const ScanOptions& options = {});

/// Bytes of workspace that the call needs: 0 for rows of at most 8448 elements without `offsets`, and otherwise a few
/// dozen for every 8448.
inline std::size_t scan_workspace_bytes(const TensorView& x, const MutableTensorView& out,
                                        const ScanOptions& options = {}) {
  return scan_call(x, out, options).workspace_bytes();
}

/// Every kernel that this call may run at any shape, if the axis keeps the sign of its stride. No pointer is read.
inline std::vector<Kernel> scan_kernels(const TensorView& x, const MutableTensorView& out,
                                        const ScanOptions& options = {}) {
  return scan_call(x, out, options).kernels();
}

}  // namespace samebits
