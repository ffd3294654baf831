#pragma once

#include <cstddef>
#include <optional>
#include <variant>
#include <vector>

#include "samebits/call.h"
#include "samebits/tensor.h"

namespace samebits {

struct QuantizeOptions {
  Format format = Format::fp8_tensor;
  int axis = -1;  ///< the axis along which elements share a scale; `fp8_tensor` has one scale for all
  /// The scale of `fp8_tensor`, or the global scale of `nvfp4`: a positive number, or one FP32 on the device. By
  /// default it is measured from `x`, as a block's scale always is.
  std::variant<std::monostate, float, TensorView> scale = {};
  /// One FP32 that receives the global scale that was used. `nvfp4` needs it, and no other format takes it.
  std::optional<MutableTensorView> global_scale = {};
};

/// The shapes and default types of what `quantize` writes.
struct QuantizeOutput {
  OutputSpec data;
  OutputSpec scale;
  std::optional<OutputSpec> global_scale = {};
};

/// data = x / scale, rounded to nearest even and saturating; NaN stays NaN. `scale` receives the scales that were used.
///
/// `x` is BF16, FP16 or FP32. `data` and `scale` have the shapes that `quantize_output` gives, and any types that the
/// format allows. All may have any strides. docs/quantize.md gives each format's rule for its scales. The CPU and the
/// GPU return the same bits.
Call quantize_call(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
                   const QuantizeOptions& options = {});
inline void quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
                     const QuantizeOptions& options = {}, const Execution& execution = {}) {
  quantize_call(x, data, scale, options).run(execution);
}

/// FP8 data is E4M3. FP4 data and E8M0 scales are `uint8`. A scale for the whole tensor has rank 0.
QuantizeOutput quantize_output(const TensorView& x, const QuantizeOptions& options = {});

/// Bytes of workspace that the call needs: 1 KiB to measure a scale for the whole tensor on a GPU, and otherwise 0.
std::size_t quantize_workspace_bytes(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options = {});

/// Every kernel that this call may run at any shape and strides. No pointer is read.
std::vector<Kernel> quantize_kernels(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options = {});

/// out = element × scale in FP32, rounded to the type of `out`: FP32, BF16 or FP16. `x` is quantized; every tensor may
/// have any strides. It needs no workspace.
Call dequantize_call(const Operand& x, const MutableTensorView& out);
inline void dequantize(const Operand& x, const MutableTensorView& out, const Execution& execution = {}) {
  dequantize_call(x, out).run(execution);
}

/// FP32 in the shape of the values, which for FP4 is twice as long as the data along the axis.
OutputSpec dequantize_output(const Operand& x);

/// Every kernel that this call may run at any shape and strides. No pointer is read.
inline std::vector<Kernel> dequantize_kernels(const Operand& x, const MutableTensorView& out) {
  return dequantize_call(x, out).kernels();
}

}  // namespace samebits
