// The portable back end of `gdn_backward`.
#include "ops/gdn/common/params.h"
#include "ops/gdn/problem.h"
#include "ops/gdn/sm80/backward/config.h"

namespace samebits::ops::gdn::sm80::backward {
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

  Params params = backward_params<View4>(problem, plan, [](const View4& view) { return view; });
  const auto launch = [&](const auto& config, int threads, int shared_bytes) {
    plan.launch(config, {.blocks = plan.blocks(params.items.count), .threads = threads, .shared_bytes = shared_bytes},
                params);
  };
  launch(solve, block_threads, solve.team().shared().bytes);
  params.items = Items::of(sequences.spans(), o.heads(), 2 * params.slices());
  launch(sweep, block_threads, sweep.shared_bytes());
  params.items = Items::of(sequences.tiles(chunk_tokens), o.heads() / o.ratio, 1);
  launch(chunks, ChunksConfig::threads, chunks.shared().bytes);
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

}  // namespace samebits::ops::gdn::sm80::backward
