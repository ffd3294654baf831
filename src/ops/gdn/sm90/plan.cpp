// The back end of `gdn_prefill` for Hopper.
#include "ops/gdn/common/params.h"
#include "ops/gdn/problem.h"
#include "ops/gdn/sm90/config.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::gdn::sm90 {
namespace {

void plan_prefill(const Problem& problem, Plan& plan) {
  const Operands& o = problem.operands;
  const SolveConfig solve = {o.q.dtype, static_cast<u8>(o.key_dim() / 16)};
  const SweepConfig sweep = {o.q.dtype, o.sequences.state.dtype, static_cast<u16>(o.key_dim())};
  plan.list(solve);
  plan.list(sweep);
  if (problem.empty()) return;

  const recurrent::Sequences& sequences = o.sequences;
  PrefillParams params =
      prefill_params<TensorMap>(o, plan, [&](const View4& view) { return token_map(plan, view, square, 1); });

  // A sweep of few blocks leaves SMs idle, and the solver can have those. It then fills each with one block, so that it
  // leaves the others empty. Packed sequences are solved in turn, which would keep all but the first waiting.
  const int sms = plan.traits().sms;
  const i64 sweep_blocks = i64{sequences.count} * o.heads() * (o.value_dim() / SweepConfig::rows);
  params.overlapped = 5 * sweep_blocks <= i64{3} * sms && (!sequences.packed || sequences.count == 1) &&
                      sequences.tokens > chunk_tokens;
  const int team_warps = lesser(o.ratio, Team::heads);
  const int teams_per_sm =
      lesser(Team::warps / team_warps, 1024 * plan.arch().shared_kib / solve.team().shared().bytes);
  const int teams = params.overlapped ? teams_per_sm : 1;
  plan.launch(solve,
              {.blocks = plan.blocks(params.overlapped ? lesser<i64>(params.items.count, sms - sweep_blocks)
                                                       : params.items.count),
               .threads = teams * team_warps * core::warp_threads,
               .shared_bytes = teams * solve.team().shared().bytes},
              params);

  // Persistent blocks load their next item while they finish the last, but the hardware balances unequal ones better.
  params.items = Items::of(sequences.spans(), o.heads(), o.value_dim() / SweepConfig::rows);
  plan.launch(sweep,
              {.blocks = plan.blocks(sequences.packed ? params.items.count : lesser<i64>(params.items.count, sms)),
               .threads = SweepConfig::threads,
               .shared_bytes = sweep.shared().bytes},
              params);
}

void list_representatives(Plan& plan) {
  using enum DType;
  plan.list(SolveConfig{bf16, 8});
  plan.list(SweepConfig{bf16, f32, 128});
  plan.list(SweepConfig{f16, bf16, 256});
}

}  // namespace

constexpr Backend<Problem> prefill = {Backend<Problem>::supports_all, plan_prefill, list_representatives};

}  // namespace samebits::ops::gdn::sm90
