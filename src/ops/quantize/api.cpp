// The public functions: check everything, then hand the problem to a back end.
#include <algorithm>
#include <iterator>

#include "common/block_shapes.h"
#include "common/checks.h"
#include "ops/kernels.h"
#include "ops/quantize/problem.h"
#include "samebits/quantize.h"

namespace samebits {
namespace {

using ops::quantize::BlockProblem;
using ops::quantize::Problem;

std::size_t workspace_bytes(const Problem& problem) {
  return problem.from.device.is_cuda() ? gpu_workspace_bytes(problem) : 0;
}

void run(const Problem& problem, const Execution& execution) {
  problem.from.device.is_cuda() ? run_gpu(problem, execution) : run_cpu(problem);
}

}  // namespace

void quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
              const QuantizeOptions& options, const Execution& execution) {
  Problem problem = ops::quantize::describe(x, data, options);
  ops::quantize::check_scales(x, scale, options);
  const bool in_blocks = is_block_scaled(options.format);

  check::Footprint memory;
  const auto* given = std::get_if<TensorView>(&options.scale);
  const auto writes_tensor_scale = [&](const char* name, const MutableTensorView& view) {
    // A given scale may be its own output, which then needs no write.
    if (given != nullptr && given->data == view.data) return;
    memory.writes({name, view});
    problem.scale_out = static_cast<float*>(view.data);
  };
  memory.reads({"x", x});
  if (given != nullptr) memory.reads({"the given scale", *given});
  memory.writes({"data", data});
  in_blocks ? memory.writes({"scale", scale}) : writes_tensor_scale("scale", scale);
  if (options.global_scale) writes_tensor_scale("global_scale", *options.global_scale);
  memory.runs_with(execution, workspace_bytes(problem));

  if (!in_blocks) {
    run(problem, execution);
    return;
  }
  const bool on_gpu = x.device.is_cuda();
  if (problem.scale_out != nullptr)
    on_gpu ? write_global_scale_gpu(problem, execution) : write_global_scale_cpu(problem);
  const BlockProblem blocks =
      ops::quantize::pair_up(x, {data, scale, options.format, options.axis, options.global_scale});
  on_gpu ? quantize_gpu(blocks, execution) : quantize_cpu(blocks);
}

QuantizeOutput quantize_output(const TensorView& x, const QuantizeOptions& options) {
  ops::quantize::check_input(x, options);
  const Format format = options.format;
  const DType scale = scale_type(format) == DType::e8m0 ? DType::uint8 : scale_type(format);
  QuantizeOutput output = {
      .data = {data_shape(format, x.shape, options.axis), is_fp4(format) ? DType::uint8 : DType::e4m3},
      .scale = {scale_shape(format, x.shape, options.axis), scale}};
  if (format == Format::nvfp4) output.global_scale = OutputSpec{Dims(), DType::f32};
  return output;
}

std::size_t quantize_workspace_bytes(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options) {
  return workspace_bytes(ops::quantize::describe(x, data, options));
}

std::vector<Kernel> quantize_kernels(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options) {
  const Problem problem = ops::quantize::describe(x, data, options);
  if (!is_block_scaled(options.format)) return gpu_kernels(problem);
  std::vector<Kernel> kernels;
  if (options.format == Format::nvfp4) kernels = global_scale_kernels(problem);
  kernels.push_back(ops::quantize::quantize_blocks_kernel(options.format, x.dtype, data.dtype));
  return kernels;
}

void dequantize(const Operand& x, const MutableTensorView& out, const Execution& execution) {
  const Problem problem = ops::quantize::describe(x, out);
  check::Footprint memory;
  memory.reads("x", "x.scale", x);
  memory.writes({"out", out});
  memory.runs_with(execution, 0);

  if (!is_block_scaled(x.format)) {
    run(problem, execution);
    return;
  }
  const BlockProblem blocks = ops::quantize::pair_up(out, x);
  out.device.is_cuda() ? dequantize_gpu(blocks, execution) : dequantize_cpu(blocks);
}

OutputSpec dequantize_output(const Operand& x) {
  ops::quantize::check_input(x);
  return {values_shape(x), DType::f32};
}

std::vector<Kernel> dequantize_kernels(const Operand& x, const MutableTensorView& out) {
  const Problem problem = ops::quantize::describe(x, out);
  return is_block_scaled(x.format) ? dequantize_blocks_kernels(ops::quantize::pair_up(out, x)) : gpu_kernels(problem);
}

void ops::quantize::add_representatives(std::vector<Kernel>& kernels) {
  using enum DType;
  const auto view = [](DType type) { return MutableTensorView(nullptr, type, {1}); };
  std::ranges::copy(quantize_kernels(view(bf16), view(e4m3)), std::back_inserter(kernels));
  std::ranges::copy(quantize_kernels(view(f32), view(e5m2)), std::back_inserter(kernels));
  std::ranges::copy(dequantize_kernels({view(e4m3), view(f32), Format::fp8_tensor}, view(f32)),
                    std::back_inserter(kernels));
  const auto add_blocks = [&](Format format, DType values, DType element) {
    const MutableTensorView x(nullptr, values, {2, 2});
    const QuantizeOutput spec = quantize_output(x, {.format = format});
    const MutableTensorView data(nullptr, element, spec.data.shape);
    Operand operand(data, {nullptr, spec.scale.dtype, spec.scale.shape}, format);
    if (spec.global_scale) operand.global_scale = view(f32);
    std::ranges::copy(quantize_kernels(x, data, {.format = format}), std::back_inserter(kernels));
    std::ranges::copy(dequantize_kernels(operand, x), std::back_inserter(kernels));
  };
  add_blocks(Format::fp8_row, f32, e4m3);
  add_blocks(Format::fp8_1x128, f16, e5m2);
  add_blocks(Format::fp8_128x128, bf16, e4m3);
  add_blocks(Format::mxfp8, bf16, e4m3);
  add_blocks(Format::mxfp4, bf16, e2m1x2);
  add_blocks(Format::nvfp4, f16, e2m1x2);
}

}  // namespace samebits
