// The launches of `rms_norm_backward`: one for the rows, and one that joins the weight's gradient.
#include "ops/rows/problem.h"

namespace samebits::ops::rows {
namespace {

NormBackwardConfig config_for(const NormBackwardParams& p) {
  const int run = gpu::run_for({.aligned = true}, {&p.x, &p.grad, &p.out, &p.gate, &p.grad_residual});
  const Shape shape = {p.teams.threads > 32 ? Reach::block : Reach::lanes, static_cast<u8>(lesser(p.teams.threads, 32)),
                       static_cast<u8>(p.teams.per_lane / run), static_cast<u8>(run)};
  return {.shape = shape,
          .x = p.x.dtype,
          .grad = p.grad.dtype,
          .out = p.out.dtype,
          .weight = p.weight.dtype,
          .gate = p.gate.dtype,
          .grad_residual = p.grad_residual.dtype,
          .has_weight = p.weight.present,
          .has_gate = p.gate.present,
          .has_residual = p.grad_residual.present,
          .sums_weight = p.grad_weight.present,
          .in_pieces = p.batch.length > p.teams.piece(),
          .aligned = p.batch.aligned};
}

}  // namespace

void gpu::plan_join(const JoinParams& params, Plan& plan) {
  plan.list(JoinConfig());
  if (params.length == 0) return;
  const int blocks = params.count * ceil_div(params.length, JoinConfig::columns);
  plan.launch(JoinConfig(), {.blocks = blocks, .threads = 32 * JoinConfig::warps}, params);
}

void gpu::plan(NormBackwardParams params, Plan& plan) {
  const Batch& batch = params.batch;
  const NormTeams& teams = params.teams;
  const NormBackwardConfig config = config_for(params);
  plan.list(config);

  params.parts = parts_for(batch.rows, teams.in_block);
  if (config.sums_weight) params.part_sums = plan.take<float>(i64{params.parts} * batch.length);
  const int threads = teams.in_block * teams.threads;
  const int ring_bytes = threads / 32 * ring_stages * config.stage_bytes();
  if (!batch.empty()) plan.launch(config, {plan.blocks(params.parts), threads, 1, ring_bytes}, params);
  if (!config.sums_weight) return;
  const WeightGradient weight = {params.part_sums, params.grad_weight.data, params.grad_weight.dtype};
  plan_join({.weights = {weight}, .parts = params.parts, .length = batch.length}, plan);
}

}  // namespace samebits::ops::rows
