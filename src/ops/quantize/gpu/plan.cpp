#include "ops/quantize/problem.h"

namespace samebits::ops::quantize {
namespace {

runtime::LaunchShape launch_shape(const Walk& walk, const Plan& plan) {
  const i64 wanted = ceil_div<i64>(walk.runs(run_length), threads);
  return {.blocks = static_cast<int>(clamped<i64>(wanted, 1, lesser(plan.traits().sms, max_blocks))),
          .threads = threads};
}

/// Launches the measurement, if the problem asks for one.
ScaleSource find_scale(const Problem& problem, Plan& plan) {
  if (!problem.measured) return problem.scale;
  const TensorView& from = problem.from;
  const MeasureParams params = {.walk = plan_walk(from.shape, from.strides, from.strides),
                                .from = from.data,
                                .maxima = plan.take<u32>(max_blocks)};
  const runtime::LaunchShape shape = launch_shape(params.walk, plan);
  plan.launch(MeasureConfig{from.dtype}, shape, params);
  return {.maxima = params.maxima, .maxima_count = shape.blocks};
}

/// A thread block takes `cells_at_once`, and comes back for more only in a grid that `max_sms` has cut short.
void launch(const auto& config, const BlockProblem& problem, const Cells& cells, int cells_at_once, Plan& plan) {
  plan.list(config);
  if (cells.count == 0) return;
  plan.launch(config, {.blocks = plan.blocks(ceil_div<i64>(cells.count, cells_at_once)), .threads = cell_threads},
              problem.params(cells));
}

/// Either form of a format's kernel, since the strides choose.
void list_dequantizers(Format format, DType values, DType element, Plan& plan) {
  plan.list(DequantizeBlocksConfig{format, values, element, false});
  if (!is_fp4(format)) plan.list(DequantizeBlocksConfig{format, values, element, true});
}

}  // namespace

void gpu::plan_conversion(const Problem& problem, Plan& plan) {
  const TensorView& from = problem.from;
  const ConvertParams params = {.walk = plan_walk(from.shape, from.strides, problem.to.strides),
                                .from = from.data,
                                .to = problem.to.data,
                                .scale = find_scale(problem, plan),
                                .scale_out = problem.scale_out};
  plan.launch(ConvertConfig{from.dtype, problem.to.dtype}, launch_shape(params.walk, plan), params);
}

void gpu::plan_global_scale(const Problem& problem, Plan& plan) {
  plan.launch(GlobalScaleConfig{}, {.threads = threads},
              GlobalScaleParams{.scale = find_scale(problem, plan), .out = problem.scale_out});
}

void gpu::plan_quantize(const BlockProblem& problem, Plan& plan) {
  const QuantizeBlocksConfig config = {problem.format, problem.values.dtype, problem.element()};
  const Cells blocks = plan_blocks(problem);
  const int team = config.fixed_team() > 0 ? config.fixed_team() : row_team(config.held_values(), blocks.length);
  launch(config, problem, blocks, cell_threads / team, plan);
}

void gpu::plan_dequantize(const BlockProblem& problem, Plan& plan) {
  list_dequantizers(problem.format, problem.values.dtype, problem.element(), plan);
  const Runs runs = plan_runs(problem);
  const DequantizeBlocksConfig config = {problem.format, problem.values.dtype, problem.element(), runs.across};
  launch(config, problem, runs.cells, cell_threads * config.batch(), plan);
}

void list_representatives(Plan& plan) {
  using enum DType;
  using enum Format;
  for (const ConvertConfig config : {ConvertConfig{bf16, e4m3}, {f32, e5m2}, {e4m3, f32}}) plan.list(config);
  for (const DType from : {bf16, f16, f32}) plan.list(MeasureConfig{from});
  plan.list(GlobalScaleConfig{});
  constexpr QuantizeBlocksConfig configs[] = {{fp8_row, f32, e4m3}, {fp8_1x128, f16, e5m2}, {fp8_128x128, bf16, e4m3},
                                              {mxfp8, bf16, e4m3},  {mxfp4, bf16, e2m1x2},  {nvfp4, f16, e2m1x2}};
  for (const QuantizeBlocksConfig& config : configs) {
    plan.list(config);
    list_dequantizers(config.format, config.values, config.element, plan);
  }
}

}  // namespace samebits::ops::quantize
