#include <limits>

#include "samebits/text.h"
#include "ops/quantize/problem.h"
#include "runtime/gpu.h"

namespace samebits::ops::quantize {

// Outside the anonymous namespace, for `Gpu::function` to find.
static Kernel kernel_of(const QuantizeBlocksConfig& config) {
  return {
      .name = concat("quantize_", config.format, '_', config.values, '_', config.element),
      .header = "ops/quantize/gpu/quantize_blocks.cuh",
      .expression = concat("samebits::ops::quantize::quantize_blocks<samebits::ops::quantize::QuantizeBlocksConfig{",
                           "samebits::Format::", config.format, ", samebits::DType::", config.values,
                           ", samebits::DType::", config.element, "}>")};
}

static Kernel kernel_of(const DequantizeBlocksConfig& config) {
  return {.name = concat("dequantize_", config.format, '_', config.element, '_', config.values,
                         config.across ? "_across" : ""),
          .header = "ops/quantize/gpu/dequantize_blocks.cuh",
          .expression =
              concat("samebits::ops::quantize::dequantize_blocks<samebits::ops::quantize::DequantizeBlocksConfig{",
                     "samebits::Format::", config.format, ", samebits::DType::", config.values,
                     ", samebits::DType::", config.element, ", ", config.across, "}>")};
}

namespace {

/// A thread block takes `cells_at_once`, and comes back for more only in a grid that `max_sms` has cut short.
template <class Config>
void launch(const Config& config, const BlockProblem& problem, const Cells& cells, int cells_at_once,
            const Execution& execution) {
  if (cells.count == 0) return;
  const i64 limit = execution.max_sms > 0 ? execution.max_sms : std::numeric_limits<int>::max();
  const auto blocks = static_cast<int>(lesser(ceil_div<i64>(cells.count, cells_at_once), limit));
  const BlocksParams params = problem.params(cells);
  const runtime::Gpu gpu(problem.values.device.index, execution.stream);
  gpu.launch(gpu.function(config), {.blocks = blocks, .threads = cell_threads}, &params);
}

DequantizeBlocksConfig dequantize_config(const BlockProblem& problem, bool across) {
  return {.format = problem.format, .values = problem.values.dtype, .element = problem.element(), .across = across};
}

}  // namespace

Kernel quantize_blocks_kernel(Format format, DType values, DType data) {
  return kernel_of(QuantizeBlocksConfig{.format = format, .values = values, .element = element_type(format, data)});
}

std::vector<Kernel> dequantize_blocks_kernels(const BlockProblem& problem) {
  std::vector<Kernel> kernels = {kernel_of(dequantize_config(problem, false))};
  if (!is_fp4(problem.format)) kernels.push_back(kernel_of(dequantize_config(problem, true)));
  return kernels;
}

void quantize_gpu(const BlockProblem& problem, const Execution& execution) {
  const QuantizeBlocksConfig config = {
      .format = problem.format, .values = problem.values.dtype, .element = problem.element()};
  const Cells blocks = plan_blocks(problem);
  const int team = config.fixed_team() > 0 ? config.fixed_team() : row_team(config.held_values(), blocks.length);
  launch(config, problem, blocks, cell_threads / team, execution);
}

void dequantize_gpu(const BlockProblem& problem, const Execution& execution) {
  const Runs runs = plan_runs(problem);
  const DequantizeBlocksConfig config = dequantize_config(problem, runs.across);
  launch(config, problem, runs.cells, cell_threads * config.batch(), execution);
}

}  // namespace samebits::ops::quantize
