// The launches of `rms_norm_backward`: one for the rows, and one that joins the weight's gradient.
#include "ops/rows/problem.h"

namespace samebits::ops::rows {
namespace {

int ring_bytes(const NormBackwardConfig& config, const NormTeams& teams) {
  return teams.in_block * teams.threads / 32 * config.stages() * config.stage_bytes();
}

NormBackwardConfig config_for(const NormBackwardParams& p, const Architecture& arch) {
  const int run = gpu::run_for({.aligned = true}, {&p.x, &p.grad, &p.out, &p.gate, &p.grad_residual});
  const Shape shape = {p.teams.threads > 32 ? Reach::block : Reach::lanes, static_cast<u8>(lesser(p.teams.threads, 32)),
                       static_cast<u8>(p.teams.per_lane / run), static_cast<u8>(run)};
  NormBackwardConfig config = {.shape = shape,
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
                               .aligned = p.batch.aligned,
                               .one_stage = false};
  // One stage takes at most 96 KiB. A KiB is left for the tables in which warps join their sums.
  config.one_stage = ring_bytes(config, p.teams) > 1024 * (arch.shared_kib - 1);
  return config;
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
  const NormBackwardConfig config = config_for(params, plan.arch());
  plan.list(config);

  params.parts = parts_for(batch.rows, teams.in_block);
  if (config.sums_weight) params.part_sums = plan.take<float>(i64{params.parts} * batch.length);
  const int threads = teams.in_block * teams.threads;
  if (!batch.empty()) plan.launch(config, {plan.blocks(params.parts), threads, 1, ring_bytes(config, teams)}, params);
  if (!config.sums_weight) return;
  const WeightGradient weight = {params.part_sums, params.grad_weight.data, params.grad_weight.dtype};
  plan_join({.weights = {weight}, .parts = params.parts, .length = batch.length}, plan);
}

}  // namespace samebits::ops::rows
