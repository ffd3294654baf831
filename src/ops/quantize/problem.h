#pragma once

#include "ops/operation.h"
#include "ops/quantize/common/config.h"
#include "samebits/quantize.h"

namespace samebits::ops::quantize {

/// A checked call in format `fp8_tensor`. It refers to the caller's views, which have one shape.
struct Problem {
  const TensorView& from;
  const MutableTensorView& to;
  bool measured = false;  // else `scale` gives it
  ScaleSource scale = {};
  float* scale_out = nullptr;
};

/// The same in a block-scaled format. `quantize` writes `data` and `scale`, and `dequantize` writes `values`.
struct BlockProblem {
  Format format = Format::mxfp8;
  int axis = 0;  // not negative
  TensorView values;
  TensorView data;
  TensorView scale;
  const float* global_scale = nullptr;

  [[nodiscard]] DType element() const { return element_type(format, data.dtype); }

  /// What a call writes came to it as a mutable view.
  [[nodiscard]] BlocksParams params(const Cells& cells) const {
    return {.cells = cells,
            .values = const_cast<void*>(values.data),
            .data = const_cast<void*>(data.data),
            .scale = const_cast<void*>(scale.data),
            .global_scale = global_scale};
  }
};

/// These check devices, types, shapes and options, and look at no pointer. For `nvfp4`, the `Problem` says where the
/// global scale comes from.
void check_input(const TensorView& x, const QuantizeOptions& options);
void check_input(const Operand& x);
Problem describe(const TensorView& x, const MutableTensorView& data, const QuantizeOptions& options);
Problem describe(const Operand& x, const MutableTensorView& out);
void check_scales(const TensorView& x, const MutableTensorView& scale, const QuantizeOptions& options);

/// Both have been checked.
BlockProblem pair_up(const TensorView& values, const Operand& quantized);

/// Visits the elements in the memory order of `to_strides`.
Walk plan_walk(const Dims& shape, const Dims& from_strides, const Dims& to_strides);

/// Cells that are blocks.
Cells plan_blocks(const BlockProblem& problem);

/// Cells that are runs along the axis on which the values lie closest.
struct Runs {
  Cells cells;
  bool across = false;  // see `DequantizeBlocksConfig`
};
Runs plan_runs(const BlockProblem& problem);

void run_cpu(const Problem& problem);
void write_global_scale_cpu(const Problem& problem);
void quantize_cpu(const BlockProblem& problem);
void dequantize_cpu(const BlockProblem& problem);

namespace gpu {
/// The tensors may be empty: the scale is still written.
void plan_conversion(const Problem& problem, Plan& plan);
void plan_global_scale(const Problem& problem, Plan& plan);
void plan_quantize(const BlockProblem& problem, Plan& plan);
void plan_dequantize(const BlockProblem& problem, Plan& plan);
}  // namespace gpu

// For operators that are built on these two. The arguments have been checked.

/// Lists a given scale, and then what is written.
void list_outputs(check::Footprint& memory, const check::Named& data, const check::Named& scale,
                  const QuantizeOptions& options);
void plan_quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
                   const QuantizeOptions& options, Plan& plan);
void plan_dequantize(const Operand& x, const MutableTensorView& out, Plan& plan);

}  // namespace samebits::ops::quantize
