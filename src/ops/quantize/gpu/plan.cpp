#include "runtime/gpu.h"

#include "samebits/text.h"
#include "ops/quantize/problem.h"

namespace samebits::ops::quantize {

// Outside the anonymous namespace, for `Gpu::function` to find.
static Kernel kernel_of(const MeasureConfig& config) {
  return {.name = concat("quantize_measure_", config.from),
          .header = "ops/quantize/gpu/tensor.cuh",
          .expression = concat("samebits::ops::quantize::measure<samebits::ops::quantize::MeasureConfig{",
                               "samebits::DType::", config.from, "}>")};
}

static Kernel kernel_of(const ConvertConfig& config) {
  return {.name = concat(is_fp8(config.to) ? "quantize_" : "dequantize_", config.from, '_', config.to),
          .header = "ops/quantize/gpu/tensor.cuh",
          .expression = concat("samebits::ops::quantize::convert<samebits::ops::quantize::ConvertConfig{",
                               "samebits::DType::", config.from, ", samebits::DType::", config.to, "}>")};
}

static Kernel kernel_of(const GlobalScaleConfig& config) {
  return {
      .name = concat("quantize_global_scale_", config.format),
      .header = "ops/quantize/gpu/tensor.cuh",
      .expression = concat("samebits::ops::quantize::write_global_scale<samebits::ops::quantize::GlobalScaleConfig{",
                           "samebits::Format::", config.format, "}>")};
}

namespace {

runtime::LaunchShape launch_shape(const Walk& walk, int sms) {
  const i64 blocks = clamped<i64>(ceil_div<i64>(walk.runs(run_length), threads), 1, lesser(sms, max_blocks));
  return {.blocks = static_cast<int>(blocks), .threads = threads};
}

/// Launches the measurement, if the problem asks for one.
ScaleSource find_scale(const runtime::Gpu& gpu, const Problem& problem, const Execution& execution) {
  if (!problem.measured) return problem.scale;
  const TensorView& from = problem.from;
  const MeasureParams params = {.walk = plan_walk(from.shape, from.strides, from.strides),
                                .from = from.data,
                                .maxima = static_cast<u32*>(execution.workspace.data)};
  const runtime::LaunchShape shape = launch_shape(params.walk, gpu.traits().limited_to(execution.max_sms).sms);
  gpu.launch(gpu.function(MeasureConfig{from.dtype}), shape, &params);
  return {.maxima = params.maxima, .maxima_count = shape.blocks};
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem) { return problem.measured ? max_blocks * sizeof(u32) : 0; }

std::vector<Kernel> gpu_kernels(const Problem& problem) {
  std::vector<Kernel> kernels = {kernel_of(ConvertConfig{problem.from.dtype, problem.to.dtype})};
  if (problem.measured) kernels.push_back(kernel_of(MeasureConfig{problem.from.dtype}));
  return kernels;
}

void run_gpu(const Problem& problem, const Execution& execution) {
  const TensorView& from = problem.from;
  const runtime::Gpu gpu(from.device.index, execution.stream);
  const int sms = gpu.traits().limited_to(execution.max_sms).sms;

  const ConvertParams params = {.walk = plan_walk(from.shape, from.strides, problem.to.strides),
                                .from = from.data,
                                .to = problem.to.data,
                                .scale = find_scale(gpu, problem, execution),
                                .scale_out = problem.scale_out};
  gpu.launch(gpu.function(ConvertConfig{from.dtype, problem.to.dtype}), launch_shape(params.walk, sms), &params);
}

std::vector<Kernel> global_scale_kernels(const Problem& problem) {
  std::vector<Kernel> kernels = {kernel_of(GlobalScaleConfig{})};
  if (problem.measured) kernels.push_back(kernel_of(MeasureConfig{problem.from.dtype}));
  return kernels;
}

void write_global_scale_gpu(const Problem& problem, const Execution& execution) {
  const runtime::Gpu gpu(problem.from.device.index, execution.stream);
  const GlobalScaleParams params = {.scale = find_scale(gpu, problem, execution), .out = problem.scale_out};
  gpu.launch(gpu.function(GlobalScaleConfig{}), {.threads = threads}, &params);
}

}  // namespace samebits::ops::quantize
