// The back end of `gdn_backward` for Hopper.
#include "ops/gdn/common/params.h"
#include "ops/gdn/problem.h"
#include "ops/gdn/sm90/backward/config.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::gdn::sm90::backward {
namespace {

void plan_backward(const Backward& problem, Plan& plan) {
  const Operands& o = problem.operands;
  const recurrent::Sequences& sequences = o.sequences;
  const SolveConfig solve = {o.q.dtype, static_cast<u8>(o.key_dim() / 16)};
  const SweepConfig sweep = {o.q.dtype, sequences.state.dtype, static_cast<u16>(o.key_dim())};
  const ChunksConfig chunks = {solve.input, solve.key_steps};
  plan.list(solve);
  plan.list(sweep);
  plan.list(chunks);
  plan.list(GatesConfig{});
  if (sequences.rows() == 0) return;

  Params params =
      backward_params<TensorMap>(problem, plan, [&](const View4& view) { return token_map(plan, view, square, 1); });
  plan.launch(solve,
              {.blocks = plan.blocks(params.items.count),
               .threads = lesser(o.ratio, Team::heads) * core::warp_threads,
               .shared_bytes = solve.team().shared().bytes},
              params);

  params.items = Items::of(sequences.spans(), o.heads(), 2 * params.slices());
  plan.launch(sweep,
              {.blocks = plan.blocks(params.items.count),
               .threads = SweepConfig::threads,
               .shared_bytes = sweep.shared().bytes},
              params);

  params.items = Items::of(sequences.tiles(chunk_tokens), o.heads() / o.ratio, 1);
  plan.launch(chunks,
              {.blocks = plan.blocks(lesser<i64>(params.items.count, plan.traits().sms)),
               .threads = ChunksConfig::threads,
               .shared_bytes = chunks.shared().bytes},
              params);
  launch_gates(problem, plan);
}

void list_representatives(Plan& plan) {
  using enum DType;
  plan.list(SolveConfig{bf16, 8});
  plan.list(SweepConfig{bf16, f32, 128});
  plan.list(ChunksConfig{bf16, 8});
  plan.list(GatesConfig{});
}

}  // namespace

constexpr Backend<Backward> backend = {Backend<Backward>::supports_all, plan_backward, list_representatives};

}  // namespace samebits::ops::gdn::sm90::backward
