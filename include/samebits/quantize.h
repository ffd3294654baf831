#pragma once

#include <cstddef>
#include <variant>
#include <vector>

#include "samebits/execution.h"
#include "samebits/kernels.h"
#include "samebits/tensor.h"

namespace samebits {

struct QuantizeOptions {
  Format format = Format::fp8_tensor;
  int axis = -1;  ///< the axis along which elements share a scale; `fp8_tensor` has one scale for all
  /// The scale to use: a positive number, or one FP32 on the device. By default it is measured from `x`.
  std::variant<std::monostate, float, TensorView> scale = {};
};

/// The shapes and default types of what `quantize` writes.
struct QuantizeOutput {
  OutputSpec data;
  OutputSpec scale;
};

/// data = x / scale, rounded to nearest even and saturating; NaN stays NaN. `scale` receives the scale that was used.
///
/// `x` is BF16, FP16 or FP32. `data` has its shape, and is E4M3 or E5M2. Both may have any strides. `scale` is one
/// FP32. A measured scale is the largest finite |x| over the largest value of `data`'s type, but never subnormal, and 1
/// if that |x| is 0. The CPU and the GPU return the same bits.
void quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
              const QuantizeOptions& options = {}, const Execution& execution = {});

/// For `fp8_tensor`: E4M3 in the shape of `x`, and an FP32 of rank 0.
QuantizeOutput quantize_output(const TensorView& x, const QuantizeOptions& options = {});

/// Bytes of workspace that the call needs: 1 KiB to measure the scale on a GPU, and 0 if it is given.
std::size_t quantize_workspace_bytes(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options = {});

/// Every kernel that this call may run at any shape and strides. No pointer is read.
std::vector<Kernel> quantize_kernels(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options = {});

/// out = element × scale, in FP32. `x` is quantized; both may have any strides. It needs no workspace.
void dequantize(const Operand& x, const MutableTensorView& out, const Execution& execution = {});

/// Every kernel that this call may run at any shape and strides. No pointer is read.
std::vector<Kernel> dequantize_kernels(const Operand& x, const MutableTensorView& out);

}  // namespace samebits
