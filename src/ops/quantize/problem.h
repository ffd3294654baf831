#pragma once

#include <cstddef>
#include <vector>

#include "ops/quantize/config.h"
#include "samebits/quantize.h"

namespace samebits::ops::quantize {

/// A checked call of `quantize` or `dequantize`. It refers to the caller's views, which have one shape.
struct Problem {
  const TensorView& from;
  const MutableTensorView& to;
  bool measured = false;  // else `scale` gives it
  ScaleSource scale = {};
  float* scale_out = nullptr;
};

/// These check devices, types, shapes and options, and look at no pointer.
void check_input(const TensorView& x, const QuantizeOptions& options);
Problem describe(const TensorView& x, const MutableTensorView& data, const QuantizeOptions& options);
Problem describe(const Operand& x, const MutableTensorView& out);

/// Visits the elements in the memory order of `to_strides`.
Walk plan_walk(const Dims& shape, const Dims& from_strides, const Dims& to_strides);

void run_cpu(const Problem& problem);

std::size_t gpu_workspace_bytes(const Problem& problem);
std::vector<Kernel> gpu_kernels(const Problem& problem);
/// The workspace is large enough. The tensors may be empty: the scale is still written.
void run_gpu(const Problem& problem, const Execution& execution);

}  // namespace samebits::ops::quantize
