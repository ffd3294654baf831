// The public functions: check everything, then hand the problem to a back end.
#include "common/checks.h"
#include "ops/quantize/problem.h"
#include "samebits/quantize.h"

namespace samebits {
namespace {

using ops::quantize::Problem;

std::size_t workspace_bytes(const Problem& problem) {
  return problem.from.device.is_cuda() ? gpu_workspace_bytes(problem) : 0;
}

void run(const Problem& problem, const check::Footprint& memory, const Execution& execution) {
  memory.runs_with(execution, workspace_bytes(problem));
  problem.from.device.is_cuda() ? run_gpu(problem, execution) : run_cpu(problem);
}

}  // namespace

void quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
              const QuantizeOptions& options, const Execution& execution) {
  Problem problem = ops::quantize::describe(x, data, options);
  check::scalar({"scale", scale}, x.device);
  // A given scale may be its own output, which then needs no write.
  const auto* given = std::get_if<TensorView>(&options.scale);
  const bool in_place = given != nullptr && given->data == scale.data;
  if (!in_place) problem.scale_out = static_cast<float*>(scale.data);

  check::Footprint memory;
  memory.reads({"x", x});
  if (given != nullptr) memory.reads({"the given scale", *given});
  memory.writes({"data", data});
  if (!in_place) memory.writes({"scale", scale});
  run(problem, memory, execution);
}

QuantizeOutput quantize_output(const TensorView& x, const QuantizeOptions& options) {
  ops::quantize::check_input(x, options);
  return {.data = {x.shape, DType::e4m3}, .scale = {Dims(), DType::f32}};
}

std::size_t quantize_workspace_bytes(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options) {
  return workspace_bytes(ops::quantize::describe(x, data, options));
}

std::vector<Kernel> quantize_kernels(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options) {
  return gpu_kernels(ops::quantize::describe(x, data, options));
}

void dequantize(const Operand& x, const MutableTensorView& out, const Execution& execution) {
  const Problem problem = ops::quantize::describe(x, out);
  check::Footprint memory;
  memory.reads("x", "x.scale", x);
  memory.writes({"out", out});
  run(problem, memory, execution);
}

std::vector<Kernel> dequantize_kernels(const Operand& x, const MutableTensorView& out) {
  return gpu_kernels(ops::quantize::describe(x, out));
}

}  // namespace samebits
